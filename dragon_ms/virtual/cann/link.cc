#include "link.h"

#include <spawn.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

namespace dragon::npu {
namespace {

constexpr int kDeviceLost = 507899;  // ACL_ERROR_RT_DRV_INTERNAL_ERROR

struct RequestHeader {
  uint64_t id, text_bytes, payload_bytes;  // an id of 0 asks for no answer
};

struct ReplyHeader {
  uint64_t id;
  Reply reply;
  uint64_t payload_bytes;  // a failure's payload is its message
};

struct Waiter {
  void* into;
  std::promise<Reply> answer;
};

std::mutex& error_lock = *new std::mutex;
std::string& last_error = *new std::string;

void KeepError(std::string reason) {
  std::lock_guard guard(error_lock);
  last_error = std::move(reason);
}

template <class Move, class Byte>
bool MoveAll(Move move, int socket, Byte* at, size_t bytes) {
  while (bytes > 0) {
    const ssize_t done = move(socket, at, bytes, MSG_NOSIGNAL);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) return false;
    at += done;
    bytes -= done;
  }
  return true;
}

class Link {
 public:
  // The device's standard input is its end of the socket. It ends when this process does.
  Link() {
    int ends[2];
    const char *python = getenv("DRAGON_VIRTUAL_PYTHON"), *program = getenv("DRAGON_VIRTUAL_PROGRAM");
    if (!python || !program || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return;
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, ends[1], STDIN_FILENO);
    const char* words[] = {python, "-c", program, nullptr};
    pid_t device;
    posix_spawn(&device, python, &files, nullptr, const_cast<char**>(words), environ);
    posix_spawn_file_actions_destroy(&files);
    close(ends[1]);
    socket_ = ends[0];
    is_open_ = true;
    std::thread(&Link::ReadAnswers, this).detach();
  }

  bool Write(uint64_t id, const Json& request, const void* payload, size_t bytes) {
    const RequestHeader header{id, request.text.size(), bytes};
    const std::string start = std::string(reinterpret_cast<const char*>(&header), sizeof header) + request.text;
    std::lock_guard guard(writing_);
    return MoveAll(send, socket_, start.data(), start.size()) &&
           MoveAll(send, socket_, static_cast<const char*>(payload), bytes);
  }

  Reply Ask(const Json& request, const void* payload, size_t bytes, void* into) {
    std::unique_lock guard(waiting_lock_);
    if (!is_open_) return Lost();
    const uint64_t id = ++last_id_;
    auto answer = waiting_.emplace(id, Waiter{into, {}}).first->second.answer.get_future();
    guard.unlock();
    Write(id, request, payload, bytes);  // if this fails, so does the reader
    return answer.get();
  }

  static Reply Lost() { return {Refuse(kDeviceLost, "the device's process has ended"), {}}; }

 private:
  bool Read(void* data, size_t bytes) { return MoveAll(recv, socket_, static_cast<char*>(data), bytes); }

  void ReadAnswers() {
    for (ReplyHeader header; Read(&header, sizeof header);) {
      std::unique_lock guard(waiting_lock_);
      Waiter waiter = std::move(waiting_.extract(header.id).mapped());
      guard.unlock();
      const bool failed = header.reply.status != kSuccess;
      std::string message(failed ? header.payload_bytes : 0, '\0');
      const bool whole = Read(failed ? message.data() : waiter.into, header.payload_bytes);
      if (!message.empty()) KeepError(std::move(message));
      waiter.answer.set_value(whole ? header.reply : Lost());
    }
    std::lock_guard guard(waiting_lock_);
    is_open_ = false;
    for (auto& [id, waiter] : waiting_) waiter.answer.set_value(Lost());
  }

  int socket_ = -1;
  std::mutex writing_, waiting_lock_;
  bool is_open_ = false;
  uint64_t last_id_ = 0;
  std::map<uint64_t, Waiter> waiting_;
};

// Never destroyed: MindSpore's static destructors still call the device.
Link& TheLink() {
  static Link& link = *new Link;
  return link;
}

}  // namespace

Json::Json(double value) {
  char digits[32];
  snprintf(digits, sizeof digits, "%.17e", value);
  text = std::isnan(value) ? "NaN" : std::isinf(value) ? (value < 0 ? "-Infinity" : "Infinity") : digits;
}

Json::Json(const char* value) : text("\"") {
  for (; *value; ++value) {
    const bool is_plain = static_cast<unsigned char>(*value) >= ' ' && *value != '"' && *value != '\\';
    text += is_plain ? std::string(1, *value) : "\\u00" + Hex(value, 1);
  }
  text += '"';
}

std::string Hex(const void* data, size_t bytes) {
  std::string digits;
  for (auto* at = static_cast<const unsigned char*>(data); bytes--; ++at) {
    digits += {"0123456789abcdef"[*at >> 4], "0123456789abcdef"[*at & 15]};
  }
  return digits;
}

int Post(const Json& request, const void* payload, size_t bytes) {
  return TheLink().Write(0, request, payload, bytes) ? kSuccess : Link::Lost().status;
}

Reply Ask(const Json& request, const void* payload, size_t bytes, void* into) {
  return TheLink().Ask(request, payload, bytes, into);
}

int Refuse(int status, const std::string& reason) {
  fprintf(stderr, "Virtual NPU: %s\n", reason.c_str());
  KeepError("Virtual NPU: " + reason);
  return status;
}

const char* TakeLastError() {
  thread_local std::string taken;
  std::lock_guard guard(error_lock);
  taken = std::exchange(last_error, "");
  return taken.empty() ? nullptr : taken.c_str();
}

}  // namespace dragon::npu

// What every function that is not written calls.
extern "C" int dragon_not_written(const char* name) {
  return dragon::npu::Refuse(dragon::npu::kNotSupported, std::string(name) + " is not written for this device");
}
