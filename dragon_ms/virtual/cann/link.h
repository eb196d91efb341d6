// The host's end of its connection to the process that plays the device (`device/server.py`).
// A request is a JSON array, [method, arguments...], and a payload of bytes.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

namespace dragon::npu {

constexpr int kSuccess = 0;
constexpr int kInvalidParameter = 100000;  // ACL_ERROR_INVALID_PARAM
constexpr int kNotSupported = 200001;      // ACL_ERROR_API_NOT_SUPPORT

struct Json {
  std::string text;

  Json() : text("null") {}
  Json(bool value) : text(value ? "true" : "false") {}
  Json(double value);
  Json(const char* value);
  Json(const std::string& value) : Json(value.c_str()) {}
  Json(const void* address) : Json(reinterpret_cast<uint64_t>(address)) {}
  template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
  Json(T value) : text(std::to_string(value)) {}
  template <class T>
  Json(const std::vector<T>& items) : text("[") {
    for (const auto& item : items) text += (text.size() > 1 ? "," : "") + Json(item).text;
    text += "]";
  }
};

template <class... Items>
Json List(const Items&... items) {
  return std::vector<Json>{Json(items)...};
}

std::string Hex(const void* data, size_t bytes);

struct Reply {
  int64_t status;
  uint64_t values[2];
};

// Queues a request. If it fails, the next wait does, as on a device.
int Post(const Json& request, const void* payload = nullptr, size_t bytes = 0);
// Returns once the device has answered. The answer's payload goes to `into`.
Reply Ask(const Json& request, const void* payload = nullptr, size_t bytes = 0, void* into = nullptr);

// Prints `reason`, keeps it for aclGetRecentErrMsg, and returns `status`.
int Refuse(int status, const std::string& reason);
const char* TakeLastError();

}  // namespace dragon::npu
