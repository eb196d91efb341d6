// Messages and collectives between the ranks of one machine, over connected sockets. Knows nothing of MindSpore.
#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

namespace dragon::cluster {

// Adds `part` into `total`; both hold `bytes` bytes.
using Combine = std::function<void(void* total, const void* part, size_t bytes)>;

// One rank's connections to all the others. What can fail throws std::runtime_error.
class Mesh {
 public:
  // Takes over `sockets`, one for each rank; the entry of this rank is unused. With `strict`, a send returns only once
  // its receive has run. A time-out's message names `timeout_variable`.
  Mesh(unsigned rank, const std::vector<int>& sockets, double timeout_seconds, std::string timeout_variable,
       bool strict);
  void Close();

  unsigned rank() const { return rank_; }
  const std::string& failure() const { return failure_; }
  void CreateGroup(const std::string& group, const std::vector<unsigned>& ranks);
  std::vector<unsigned> RanksOf(const std::string& group);
  unsigned IndexIn(const std::string& group);

  // Between two ranks, a group's messages match in the order of issue, as on a device.
  void Send(const std::string& group, unsigned to_index, const void* data, size_t bytes);
  void Receive(const std::string& group, unsigned from_index, void* data, size_t bytes);
  void AllGather(const std::string& group, const void* part, void* whole, size_t part_bytes);
  // Parts are combined in rank order, so every rank and every run gets the same bits.
  void AllReduce(const std::string& group, const void* part, void* total, size_t bytes, const Combine& combine);
  void ReduceScatter(const std::string& group, const void* parts, void* total, size_t part_bytes,
                     const Combine& combine);

 private:
  using Bytes = std::vector<char>;
  struct Peer {
    int socket = -1;
    bool gone = false;
    std::mutex writing;
    std::map<std::string, std::deque<Bytes>> inbox;  // by channel
    std::thread reader;
  };

  template <class... Parts>
  [[noreturn]] void Fail(const Parts&... parts);
  [[noreturn]] void FailGone(unsigned peer);
  void WriteAll(unsigned to, const void* data, size_t bytes);
  void Deliver(unsigned from, const std::string& channel, Bytes payload);
  void ReadUntilClosed(unsigned from);
  void Put(unsigned to, const std::string& channel, const void* data, size_t bytes);
  Bytes Take(unsigned from, const std::string& channel, size_t bytes);
  template <class Use>
  void Exchange(const std::string& channel, const std::vector<unsigned>& ranks, const void* parts, size_t stride,
                size_t bytes, Use use);
  void Reduce(const std::string& name, const std::string& group, const void* parts, size_t stride, void* total,
              size_t bytes, const Combine& combine);

  const unsigned rank_;
  const double timeout_seconds_;
  const std::string timeout_variable_;
  const bool strict_;
  std::deque<Peer> peers_;
  std::map<std::string, std::vector<unsigned>> groups_;
  int first_gone_ = -1;
  std::string failure_;
  std::mutex lock_;  // guards the inboxes, the `gone` flags and the three fields above
  std::condition_variable arrival_;
};

// The mesh that was opened last. A CPU rank has only one, and its graphs' collectives use it.
Mesh& Latest();

}  // namespace dragon::cluster
