#include "plan/schedule.h"

#include <queue>
#include <stdexcept>
#include <tuple>

namespace tokenfeed {

Schedule::Schedule(const std::vector<Share>& shares, const Order& order, bool is_periodic,
                   u64 first_row, const std::vector<i64>& credits)
    : num_sources_(shares.size()), first_row_(first_row) {
  const Key key = first_row_ > 0 ? order.key("", "blend").with(first_row_) : order.key("", "blend");
  // Ties go by name, so that the order in which sources are listed plays no part.
  using Entry = std::tuple<u64, std::string_view, u64>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> lightest;
  for (const auto& [name, weight] : shares) {
    if (weight > 0) lightest.emplace(weight, name, nodes_.size());
    const i64 credit = credits.empty() ? 0 : credits.at(nodes_.size());
    nodes_.push_back({.weight = weight, .key = key.with(name), .credit = credit});
  }
  while (lightest.size() > 1) {
    const auto [light_weight, name, light] = lightest.top();
    lightest.pop();
    const u64 heavy = std::get<2>(lightest.top());
    lightest.pop();
    const u64 weight = light_weight + nodes_[heavy].weight;
    lightest.emplace(weight, name, nodes_.size());
    // The light child is owed its credit, less its share of both children's. It can get at most
    // the first row for that, or wait for one stratum.
    const i64 credit = nodes_[light].credit + nodes_[heavy].credit;
    const i128 owed = i128{nodes_[light].credit} * weight - i128{credit} * light_weight;
    const i128 lead = std::clamp(owed >> kCreditBits, -i128{weight}, i128{weight - light_weight});
    nodes_.push_back({weight, nodes_[light].key.with(nodes_[heavy].key.bits(0)), light, heavy,
                      credit, static_cast<i64>(lead)});
  }
  if (lightest.empty()) throw std::invalid_argument("no source has a weight");
  root_ = std::get<2>(lightest.top());
  period_ = is_periodic ? nodes_[root_].weight : kUnlimited;
}

Schedule::Split Schedule::split(const Node& node, u64 row) const {
  const u128 light = nodes_[node.light].weight;
  const i128 reached = static_cast<i128>((u128{row} + 1) * light) + node.lead - 1;
  if (reached < 0) return {0, false};
  const auto stratum = static_cast<u64>(static_cast<u128>(reached) / node.weight);
  const auto start_of = [&](u64 number) {
    const i128 start = std::max<i128>(i128{number} * node.weight - node.lead, 0);
    return static_cast<u64>(static_cast<u128>(start) / light);
  };
  const u64 begin = start_of(stratum);
  const u64 end = start_of(stratum + 1);
  const u64 chosen = begin + below(node.key.bits(stratum), end - begin);
  return {stratum + (chosen < row), chosen == row};
}

Schedule::Turn Schedule::at(u64 row) const {
  row -= first_row_;
  const u64 periods = row / period_;
  row %= period_;
  u64 at = root_;
  while (at >= num_sources_) {
    const Node& node = nodes_[at];
    const Split parts = split(node, row);
    at = parts.is_light ? node.light : node.heavy;
    row = parts.is_light ? parts.light_before : row - parts.light_before;
  }
  return {at, periods * nodes_[at].weight + row};
}

std::vector<u64> Schedule::counts(u64 rows) const {
  rows -= std::min(rows, first_row_);
  std::vector<u64> reaching(nodes_.size());
  reaching[root_] = rows % period_;
  for (u64 at = nodes_.size(); at-- > num_sources_;) {
    const Node& node = nodes_[at];
    reaching[node.light] = split(node, reaching[at]).light_before;
    reaching[node.heavy] = reaching[at] - reaching[node.light];
  }
  reaching.resize(num_sources_);
  for (u64 i = 0; i < num_sources_; ++i) reaching[i] += rows / period_ * nodes_[i].weight;
  return reaching;
}

}  // namespace tokenfeed
