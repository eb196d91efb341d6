// How an operator walks its tiles: which thread takes which neurons, what stays in the cache, and how sums are joined.
#pragma once

#include "dragon_ms/ops/backends/cpu/sparse/panel.h"

namespace dragon {

// Rows of tokens, cut into blocks. A row's last block may be short.
struct Blocks {
  Index rows, length;

  Index per_row() const { return ceil_div(length, kSide); }
  Index count() const { return rows * per_row(); }
  Index first_token(Index block) const { return block / per_row() * length + block % per_row() * kSide; }
  Index tokens(Index block) const { return extent(length, block % per_row()); }
};

// A range of groups of neurons.
struct Span {
  Index begin, end;

  Index size() const { return end - begin; }

  template <class Visit>
  void for_each_piece(Index longest, Visit visit) const {
    for (Index first = begin; first < end; first += longest) visit(Span{first, std::min(first + longest, end)});
  }
};

// Cuts the neurons of `problems` independent problems into slices, one a task. Each slice makes its own sum over
// neurons, which costs a pass over memory, so there are only as many as keep the threads busy.
class Slices {
 public:
  Slices(Index problems, Index neurons, Index fewest_groups = 4) : groups_(ceil_div(neurons, kSide)) {
    constexpr Index kFewestTasks = 8, kMostTasks = 64, kAmpleSlice = 32;
    const auto for_tasks = [&](Index tasks) { return ceil_div(tasks, std::max<Index>(problems, 1)); };
    count_ = std::max({Index{1}, std::min(for_tasks(kFewestTasks), groups_ / fewest_groups),
                       std::min(for_tasks(kMostTasks), groups_ / kAmpleSlice)});
  }

  Index count() const { return count_; }
  Span operator[](Index slice) const { return {groups_ * slice / count_, groups_ * (slice + 1) / count_}; }

 private:
  Index groups_, count_;
};

// How many groups' weights, in `matrices` panels each, to hold in the second-level cache while the tokens stream past.
inline Index resident_groups(Index matrices, Index width) {
  constexpr Index kBytes = kLanes == 16 ? 512 << 10 : 256 << 10;
  return std::max<Index>(1, kBytes / (matrices * Panel::size(std::max<Index>(width, 1)) * sizeof(float)));
}

// A tensor [rows, length, D] as one panel a block.
inline Panels token_panels(Scratch& scratch, const float* tokens, Blocks blocks, Index width) {
  const Panels panels(scratch, blocks.count(), width);
  parallel_for(blocks.count(), [&](Index block) {
    panels[block].read_rows(tokens + blocks.first_token(block) * width, blocks.tokens(block));
  });
  return panels;
}

// The same as one matrix [D, kSide] a block, for `project`.
inline float* transposed_tokens(Scratch& scratch, const float* tokens, Blocks blocks, Index width) {
  float* transposed = scratch.take(blocks.count() * width * kSide);
  parallel_for(blocks.count(), [&](Index block) {
    float* matrix = transposed + block * width * kSide;
    if (blocks.tokens(block) < kSide) std::fill_n(matrix, width * kSide, 0);
    transpose(tokens + blocks.first_token(block) * width, width, blocks.tokens(block), width, matrix, kSide);
  });
  return transposed;
}

// One sum over neurons for each task and token, joined afterwards in the tasks' order.
class PartialSums {
 public:
  PartialSums(Scratch& scratch, Index tasks, Blocks blocks, Index width)
      : panels_(scratch, tasks * blocks.count(), width), tasks_(tasks), blocks_(blocks), width_(width) {}

  // A task clears each panel when it first comes to it, so that it is in the cache for what follows.
  Panel open(Index task, Index block, bool first) const {
    const Panel panel = panels_[task * blocks_.count() + block];
    if (first) panel.clear();
    return panel;
  }

  // Writes `outputs` tensors [rows, length, D], each the sum of an equal share of the tasks.
  void join(float* sums, Index outputs = 1) const {
    parallel_for(outputs * blocks_.count(), [&](Index i) {
      const Index output = i / blocks_.count(), block = i % blocks_.count(), share = tasks_ / outputs;
      const Panel total = open(output * share, block, false);
      for (Index task = 1; task < share; ++task) total.add(open(output * share + task, block, false));
      total.write_rows(sums + (output * blocks_.rows * blocks_.length + blocks_.first_token(block)) * width_,
                       blocks_.tokens(block));
    });
  }

 private:
  Panels panels_;
  Index tasks_;
  Blocks blocks_;
  Index width_;
};

// One head's matrix of weights or of their gradients, a few groups of neurons at a time.
class Resident {
 public:
  enum Layout { kNeuronRows, kNeuronColumns };  // [N, D] or [D, N]

  Resident(Scratch& scratch, float* matrix, Layout layout, Index neurons, Index width, Span groups)
      : panels_(scratch, groups.size(), width), matrix_(matrix), layout_(layout), neurons_(neurons), groups_(groups) {}

  Panel operator[](Index group) const { return panels_[group - groups_.begin]; }

  const Resident& read() const {
    for (Index g = groups_.begin; g < groups_.end; ++g) {
      layout_ == kNeuronRows ? (*this)[g].read_rows(start(g), extent(neurons_, g))
                             : (*this)[g].read_columns(start(g), neurons_, extent(neurons_, g));
    }
    return *this;
  }

  const Resident& clear() const {
    for (Index g = groups_.begin; g < groups_.end; ++g) (*this)[g].clear();
    return *this;
  }

  void write() const {
    for (Index g = groups_.begin; g < groups_.end; ++g) {
      layout_ == kNeuronRows ? (*this)[g].write_rows(start(g), extent(neurons_, g))
                             : (*this)[g].write_columns(start(g), neurons_, extent(neurons_, g));
    }
  }

 private:
  float* start(Index g) const { return matrix_ + g * kSide * (layout_ == kNeuronRows ? (*this)[g].width() : 1); }

  Panels panels_;
  float* matrix_;
  Layout layout_;
  Index neurons_;
  Span groups_;
};

// visit(task, head, groups, whether they are the task's first), with all heads' slices spread over the threads.
template <class Visit>
void sweep(Index heads, const Slices& slices, Index resident, Visit visit) {
  parallel_for(heads * slices.count(), [&](Index task) {
    const Span slice = slices[task % slices.count()];
    slice.for_each_piece(resident,
                         [&](Span groups) { visit(task, task / slices.count(), groups, groups.begin == slice.begin); });
  });
}

}  // namespace dragon
