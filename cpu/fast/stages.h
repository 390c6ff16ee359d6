// Cuts the traffic between servers into stages in which each server sends to one other and receives from one.
//
// The textbook way pads the matrix until all its sums equal the largest, and then peels off perfect
// matchings. Two changes give far fewer stages of the same total length. The padding is not placed in
// advance: a row and a column each keep their slack, which any of their cells may use. And a matching takes
// only cells that can fill a stage of some threshold length, which falls only when no such matching is left.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace ubep::fast {

struct Send {
  int32_t to;    // a server
  int64_t rows;  // on each lane, at most
};

struct Stages {
  std::vector<int64_t> lengths;
  std::vector<Send> sends;  // [stage][server]
};

class Decomposition {
 public:
  Decomposition(std::vector<int64_t> quotas, int servers)
      : n_(servers),
        left_(std::move(quotas)),
        row_slack_(n_),
        column_slack_(n_),
        column_of_(n_, -1),
        row_of_(n_, -1),
        came_from_(n_) {
    for (int row = 0; row < n_; ++row) {
      for (int column = 0; column < n_; ++column) {
        row_slack_[row] -= left(row, column);
        column_slack_[column] -= left(row, column);
      }
    }
    for (int index = 0; index < n_; ++index)
      length_ = std::max({length_, -row_slack_[index], -column_slack_[index]});
    for (int index = 0; index < n_; ++index) {
      row_slack_[index] += length_;
      column_slack_[index] += length_;
    }
    threshold_ = length_;
    for (int row = 0; row < n_; ++row) {
      int64_t best = 0;
      for (int column = 0; column < n_; ++column) best = std::max(best, room(row, column));
      threshold_ = std::min(threshold_, best);
    }
  }

  Stages run() {
    Stages stages;
    while (length_ > 0) {
      for (int row = 0; row < n_; ++row) {
        if (column_of_[row] < 0) take_free_column(row);
      }
      for (int row = 0; row < n_; ++row) {
        if (column_of_[row] < 0) augment(row);
      }
      peel(stages);
    }
    return stages;
  }

 private:
  int64_t& left(int row, int column) { return left_[size_t(row) * n_ + column]; }
  // The longest stage that the cell can fill, with its rows and then with padding.
  int64_t room(int row, int column) {
    return left(row, column) + std::min(row_slack_[row], column_slack_[column]);
  }

  void take_free_column(int row) {
    int best = -1;
    int64_t most = -1;
    for (int column = 0; column < n_; ++column) {
      if (row_of_[column] >= 0 || left(row, column) <= most || room(row, column) < threshold_) continue;
      best = column;
      most = left(row, column);
    }
    if (best >= 0) row_of_[column_of_[row] = best] = row;
  }

  // Grows a tree of alternating paths from a free row. Where it is stuck, the threshold falls. The padded
  // matrix has equal sums, so by Hall's theorem some cell with room leads on.
  void augment(int start) {
    std::fill(came_from_.begin(), came_from_.end(), -1);
    queue_.assign(1, start);
    for (;;) {
      int64_t best_refused = 0;
      for (size_t next = 0; next < queue_.size(); ++next) {
        const int row = queue_[next];
        for (int column = 0; column < n_; ++column) {
          if (came_from_[column] >= 0) continue;
          if (const int64_t has = room(row, column); has < threshold_) {
            best_refused = std::max(best_refused, has);
            continue;
          }
          came_from_[column] = row;
          if (row_of_[column] < 0) return flip(column);
          queue_.push_back(row_of_[column]);
        }
      }
      threshold_ = std::min(best_refused, threshold_ - 1 - threshold_ / 16);
    }
  }

  void flip(int column) {
    while (column >= 0) {
      const int row = row_of_[column] = came_from_[column];
      std::swap(column, column_of_[row]);
    }
  }

  void peel(Stages& stages) {
    int64_t length = length_, most = 0;
    for (int row = 0; row < n_; ++row) {
      length = std::min(length, room(row, column_of_[row]));
      most = std::max(most, left(row, column_of_[row]));
    }
    length = std::min(length, most);
    stages.lengths.push_back(length);
    length_ -= length;
    threshold_ = std::min(threshold_, length_);
    for (int row = 0; row < n_; ++row) {
      const int column = column_of_[row];
      const int64_t rows = std::min(length, left(row, column));
      stages.sends.push_back({column, rows});
      left(row, column) -= rows;
      row_slack_[row] -= length - rows;
      column_slack_[column] -= length - rows;
      if (left(row, column) == 0 || room(row, column) < threshold_) column_of_[row] = row_of_[column] = -1;
    }
  }

  const int n_;
  std::vector<int64_t> left_, row_slack_, column_slack_;
  std::vector<int> column_of_, row_of_, came_from_, queue_;
  int64_t length_ = 0, threshold_ = 0;
};

// Longest first, because the last stage's rows are redistributed with nothing to hide behind.
inline Stages decompose(std::vector<int64_t> quotas, int servers) {
  const Stages found = Decomposition(std::move(quotas), servers).run();
  std::vector<int> order(found.lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int a, int b) { return found.lengths[a] > found.lengths[b]; });
  Stages sorted;
  sorted.sends.reserve(found.sends.size());
  for (const int stage : order) {
    sorted.lengths.push_back(found.lengths[stage]);
    const auto first = found.sends.begin() + int64_t(stage) * servers;
    sorted.sends.insert(sorted.sends.end(), first, first + servers);
  }
  return sorted;
}

}  // namespace ubep::fast
