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
#include <utility>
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
        came_from_(n_),
        free_(n_),
        queue_(n_),
        unreached_(n_) {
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
    stages.lengths.reserve(4 * n_);
    stages.sends.reserve(size_t(4) * n_ * n_);
    while (length_ > 0) {
      num_free_ = 0;
      for (int column = 0; column < n_; ++column) {
        free_[num_free_] = column;
        num_free_ += row_of_[column] < 0;
      }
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
  // A quota has at most 50 bits, which leaves room for an index below it.
  static constexpr int kIndexBits = 10;

  int64_t& left(int row, int column) { return left_[size_t(row) * n_ + column]; }
  // The longest stage that the cell can fill, with its rows and then with padding.
  int64_t room(int row, int column) {
    return left(row, column) + std::min(row_slack_[row], column_slack_[column]);
  }

  // Matches a row to the free column with the most rows left, if any has room. The loops here and below have
  // no branch on a cell, which could not be predicted.
  bool take_free_column(int row) {
    int64_t best = -1;
    for (int index = 0; index < num_free_; ++index) {
      const int64_t refused = (room(row, free_[index]) - threshold_) >> 63;
      best = std::max(best, left(row, free_[index]) << kIndexBits | index | refused);
    }
    if (best < 0) return false;
    int& taken = free_[best & ((1 << kIndexBits) - 1)];
    int column = std::exchange(taken, free_[--num_free_]);
    // Each row on the path that led here passes its column on.
    for (came_from_[column] = row; column >= 0; std::swap(column, column_of_[row])) {
      row = row_of_[column] = came_from_[column];
    }
    return true;
  }

  // Grows a tree of alternating paths from a free row. Where it is stuck, the threshold falls. The padded
  // matrix has equal sums, so by Hall's theorem some cell with room leads on.
  void augment(int start) {
    int rows = 1, unreached = 0;
    queue_[0] = start;
    for (int column = 0; column < n_; ++column) {
      unreached_[unreached] = column;
      unreached += row_of_[column] >= 0;
    }
    for (;; lower_threshold(rows, unreached)) {
      for (int next = 0; next < rows; ++next) {
        if (take_free_column(queue_[next])) return;
      }
      for (int next = 0; next < rows; ++next) {
        const int row = queue_[next], first_new = rows;
        for (int index = 0, count = std::exchange(unreached, 0); index < count; ++index) {
          const int column = unreached_[unreached] = unreached_[index];
          const bool reached = room(row, column) >= threshold_;
          came_from_[column] = row;
          queue_[rows] = row_of_[column];
          rows += reached;
          unreached += !reached;
        }
        for (int fresh = first_new; fresh < rows; ++fresh) {
          if (take_free_column(queue_[fresh])) return;
        }
      }
    }
  }

  void lower_threshold(int rows, int unreached) {
    int64_t best = 0;
    for (int next = 0; next < rows; ++next) {
      for (int index = 0; index < unreached; ++index)
        best = std::max(best, room(queue_[next], unreached_[index]));
      for (int index = 0; index < num_free_; ++index) best = std::max(best, room(queue_[next], free_[index]));
    }
    threshold_ = std::min(best, threshold_ - 1 - threshold_ / 16);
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
  std::vector<int> column_of_, row_of_, came_from_, free_, queue_, unreached_;
  int num_free_ = 0;
  int64_t length_ = 0, threshold_ = 0;
};

// Longest first, because the last stage's rows are redistributed with nothing to hide behind.
inline Stages decompose(std::vector<int64_t> quotas, int servers) {
  const Stages found = Decomposition(std::move(quotas), servers).run();
  std::vector<int> order(found.lengths.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](int a, int b) { return std::pair(found.lengths[b], a) < std::pair(found.lengths[a], b); });
  Stages sorted;
  sorted.lengths.reserve(order.size());
  sorted.sends.reserve(found.sends.size());
  for (const int stage : order) {
    sorted.lengths.push_back(found.lengths[stage]);
    const auto first = found.sends.begin() + int64_t(stage) * servers;
    sorted.sends.insert(sorted.sends.end(), first, first + servers);
  }
  return sorted;
}

}  // namespace ubep::fast
