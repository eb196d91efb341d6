#include "transport.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <sstream>
#include <stdexcept>

namespace dragon::cluster {
namespace {

struct Header {
  uint64_t channel_bytes, payload_bytes;
};

Mesh* latest = nullptr;

bool ReadAll(int socket, void* data, size_t bytes) {
  for (auto* at = static_cast<char*>(data); bytes > 0;) {
    const ssize_t done = recv(socket, at, bytes, 0);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) return false;
    at += done;
    bytes -= done;
  }
  return true;
}

}  // namespace

Mesh& Latest() { return *latest; }

Mesh::Mesh(unsigned rank, const std::vector<int>& sockets, double timeout_seconds, std::string timeout_variable,
           bool strict)
    : rank_(rank),
      timeout_seconds_(timeout_seconds),
      timeout_variable_(std::move(timeout_variable)),
      strict_(strict),
      peers_(sockets.size()) {
  const timeval patience{static_cast<time_t>(timeout_seconds) + 1, 0};
  for (unsigned peer = 0; peer < sockets.size(); ++peer) {
    if (peer == rank) continue;
    peers_[peer].socket = sockets[peer];
    setsockopt(sockets[peer], SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    peers_[peer].reader = std::thread(&Mesh::ReadUntilClosed, this, peer);
  }
}

void Mesh::Close() {
  for (Peer& peer : peers_) {
    if (!peer.reader.joinable()) continue;
    shutdown(peer.socket, SHUT_RDWR);
    peer.reader.join();
    close(peer.socket);
    peer.socket = -1;
  }
}

// The first failure is kept for Python, because MindSpore buries a kernel's message in its own.
template <class... Parts>
void Mesh::Fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  std::lock_guard guard(lock_);
  if (failure_.empty()) failure_ = message.str();
  throw std::runtime_error(message.str());
}

void Mesh::FailGone(unsigned peer) {
  std::unique_lock guard(lock_);
  const int first = first_gone_ < 0 ? static_cast<int>(peer) : first_gone_;
  guard.unlock();
  Fail("rank ", first, " has ended, so rank ", rank_, " cannot go on; the cause is in rank ", first, "'s log");
}

void Mesh::WriteAll(unsigned to, const void* data, size_t bytes) {
  for (auto* at = static_cast<const char*>(data); bytes > 0;) {
    const ssize_t done = send(peers_[to].socket, at, bytes, MSG_NOSIGNAL);
    if (done < 0 && errno == EINTR) continue;
    if (done < 0 && errno == EAGAIN) {
      Fail("rank ", rank_, " waited ", timeout_seconds_, " s for rank ", to, " to read its socket");
    }
    if (done < 0) FailGone(to);
    at += done;
    bytes -= done;
  }
}

void Mesh::Deliver(unsigned from, const std::string& channel, Bytes payload) {
  std::lock_guard guard(lock_);
  peers_[from].inbox[channel].push_back(std::move(payload));
  arrival_.notify_all();
}

// Draining every socket all the time means that a write never waits for the peer's graph.
void Mesh::ReadUntilClosed(unsigned from) {
  const int socket = peers_[from].socket;
  for (Header header; ReadAll(socket, &header, sizeof header);) {
    std::string channel(header.channel_bytes, '\0');
    Bytes payload(header.payload_bytes);
    if (!ReadAll(socket, channel.data(), channel.size()) || !ReadAll(socket, payload.data(), payload.size())) break;
    Deliver(from, channel, std::move(payload));
  }
  std::lock_guard guard(lock_);
  peers_[from].gone = true;
  if (first_gone_ < 0) first_gone_ = static_cast<int>(from);
  arrival_.notify_all();
}

void Mesh::Put(unsigned to, const std::string& channel, const void* data, size_t bytes) {
  const auto* begin = static_cast<const char*>(data);
  if (to == rank_) return Deliver(to, channel, Bytes(begin, begin + bytes));
  std::lock_guard guard(peers_[to].writing);
  const Header header{channel.size(), bytes};
  WriteAll(to, &header, sizeof header);
  WriteAll(to, channel.data(), channel.size());
  WriteAll(to, data, bytes);
}

Mesh::Bytes Mesh::Take(unsigned from, const std::string& channel, size_t bytes) {
  Peer& peer = peers_[from];
  std::unique_lock guard(lock_);
  auto& queue = peer.inbox[channel];
  const bool woken = arrival_.wait_for(guard, std::chrono::duration<double>(timeout_seconds_),
                                       [&] { return !queue.empty() || peer.gone; });
  if (queue.empty()) {
    guard.unlock();
    if (woken) FailGone(from);
    Fail("rank ", rank_, " waited ", timeout_seconds_, " s for rank ", from, " (", channel,
         "); if that rank is only slow, raise ", timeout_variable_);
  }
  Bytes payload = std::move(queue.front());
  queue.pop_front();
  guard.unlock();
  if (payload.size() != bytes) {
    Fail("rank ", rank_, " expected ", bytes, " bytes from rank ", from, " (", channel, ") and got ", payload.size(),
         ": the two ranks disagree on the order of their messages");
  }
  return payload;
}

// Member i gets the `bytes` at `parts + i * stride`; `use` then sees each member's message, in rank order.
template <class Use>
void Mesh::Exchange(const std::string& channel, const std::vector<unsigned>& ranks, const void* parts, size_t stride,
                    size_t bytes, Use use) {
  for (size_t i = 0; i < ranks.size(); ++i) Put(ranks[i], channel, static_cast<const char*>(parts) + i * stride, bytes);
  for (size_t i = 0; i < ranks.size(); ++i) use(i, Take(ranks[i], channel, bytes).data());
}

void Mesh::Reduce(const std::string& name, const std::string& group, const void* parts, size_t stride, void* total,
                  size_t bytes, const Combine& combine) {
  Exchange(name + " in " + group, RanksOf(group), parts, stride, bytes, [&](size_t i, const char* part) {
    if (i == 0)
      std::memcpy(total, part, bytes);
    else
      combine(total, part, bytes);
  });
}

void Mesh::CreateGroup(const std::string& group, const std::vector<unsigned>& ranks) {
  std::lock_guard guard(lock_);
  groups_[group] = ranks;
}

std::vector<unsigned> Mesh::RanksOf(const std::string& group) {
  {
    std::lock_guard guard(lock_);
    if (auto known = groups_.find(group); known != groups_.end()) return known->second;
  }
  if (group.find("world_group") == std::string::npos) Fail("nobody created the group ", group);
  std::vector<unsigned> all(peers_.size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

unsigned Mesh::IndexIn(const std::string& group) {
  const auto ranks = RanksOf(group);
  return std::find(ranks.begin(), ranks.end(), rank_) - ranks.begin();
}

void Mesh::Send(const std::string& group, unsigned to_index, const void* data, size_t bytes) {
  const unsigned to = RanksOf(group).at(to_index);
  Put(to, "Send in " + group, data, bytes);
  if (strict_) Take(to, "Receive in " + group, 0);
}

void Mesh::Receive(const std::string& group, unsigned from_index, void* data, size_t bytes) {
  const unsigned from = RanksOf(group).at(from_index);
  std::memcpy(data, Take(from, "Send in " + group, bytes).data(), bytes);
  if (strict_) Put(from, "Receive in " + group, nullptr, 0);
}

void Mesh::AllGather(const std::string& group, const void* part, void* whole, size_t part_bytes) {
  Exchange("AllGather in " + group, RanksOf(group), part, 0, part_bytes, [&](size_t i, const char* theirs) {
    std::memcpy(static_cast<char*>(whole) + i * part_bytes, theirs, part_bytes);
  });
}

void Mesh::AllReduce(const std::string& group, const void* part, void* total, size_t bytes, const Combine& combine) {
  Reduce("AllReduce", group, part, 0, total, bytes, combine);
}

void Mesh::ReduceScatter(const std::string& group, const void* parts, void* total, size_t part_bytes,
                         const Combine& combine) {
  Reduce("ReduceScatter", group, parts, part_bytes, total, part_bytes, combine);
}

// What Python calls. A function that can fail returns false, and leaves the reason in cluster_failure().
template <class Action>
static bool Succeeds(Action action) {
  try {
    action();
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

extern "C" {

// A mesh is never destroyed: a process may exit while its reader threads still run.
Mesh* cluster_open(unsigned rank, unsigned size, const int* sockets, double timeout_seconds,
                   const char* timeout_variable, bool strict) {
  return latest = new Mesh(rank, {sockets, sockets + size}, timeout_seconds, timeout_variable, strict);
}

void cluster_close(Mesh* mesh) { mesh->Close(); }

const char* cluster_failure(Mesh* mesh) { return mesh->failure().c_str(); }

void cluster_create_group(Mesh* mesh, const char* group, unsigned size, const unsigned* ranks) {
  mesh->CreateGroup(group, {ranks, ranks + size});
}

bool cluster_find_group(Mesh* mesh, const char* group, unsigned* index, unsigned* size) {
  return Succeeds([&] {
    *index = mesh->IndexIn(group);
    *size = mesh->RanksOf(group).size();
  });
}

bool cluster_all_gather(Mesh* mesh, const char* group, const void* part, void* whole, size_t part_bytes) {
  return Succeeds([&] { mesh->AllGather(group, part, whole, part_bytes); });
}

bool cluster_send(Mesh* mesh, const char* group, unsigned to_index, const void* data, size_t bytes) {
  return Succeeds([&] { mesh->Send(group, to_index, data, bytes); });
}

bool cluster_receive(Mesh* mesh, const char* group, unsigned from_index, void* data, size_t bytes) {
  return Succeeds([&] { mesh->Receive(group, from_index, data, bytes); });
}

}  // extern "C"
}  // namespace dragon::cluster
