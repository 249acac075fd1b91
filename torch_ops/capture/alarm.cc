#include "torch_ops/capture/alarm.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "csrc/record/parse.h"
#include "torch_ops/capture/rendezvous.h"

namespace dlinspect::capture {
namespace {

// The step and precedence of a rank's origin, then the bytes of its line.
using Ballot = std::array<int64_t, 6>;
constexpr int64_t kNoOrigin = INT64_MAX;

std::span<const int64_t> awaited(Download& download) {
  download.wait_here();
  return download.get<int64_t>();
}

std::optional<record::StepRecord> take_origin(Lookout& lookout) {
  std::optional<record::StepRecord> own = lookout.origin();
  lookout.clear_origin();
  return own;
}

std::pair<Ballot, std::string> take_ballot(Lookout& lookout) {
  const std::optional<record::StepRecord> found = take_origin(lookout);
  if (!found || !found->origin) return {{kNoOrigin}, ""};
  std::string line = record::format_step(*found);
  Ballot own{found->step};
  std::ranges::copy(found->origin->precedence, own.begin() + 1);
  own.back() = std::ssize(line);
  return {own, std::move(line)};
}

bool precedes(const Ballot& a, const Ballot& b) {
  return std::lexicographical_compare(a.begin(), a.end() - 1, b.begin(), b.end() - 1);
}

size_t winner_of(const std::vector<Ballot>& ballots) {
  return std::ranges::min_element(ballots, precedes) - ballots.begin();
}

// `line` is the winner's.
std::optional<record::StepRecord> elected(const std::vector<Ballot>& ballots,
                                          std::string_view line) {
  std::optional<record::StepRecord> found = record::parse_step(line);
  const Ballot& first = ballots[winner_of(ballots)];
  const bool is_tied =
      std::ranges::count_if(ballots, [&](const Ballot& one) { return !precedes(first, one); }) > 1;
  if (found && found->origin && is_tied && diagnose::may_be_reduced(*found->origin)) {
    found->rank.reset();
  }
  return found;
}

// Each note is the bytes of a ballot, then its line. Returns the elected line, if there is one.
std::string elect_from_notes(const Words& notes) {
  std::vector<Ballot> ballots(notes.size());
  for (size_t rank = 0; rank < notes.size(); ++rank) {
    std::memcpy(ballots[rank].data(), notes[rank].data(), sizeof(Ballot));
  }
  const std::string line = notes[winner_of(ballots)].substr(sizeof(Ballot));
  const auto found = line.empty() ? std::nullopt : elected(ballots, line);
  return found ? record::format_step(*found) : "";
}

}  // namespace

Alarm::Alarm(AlarmOptions options) : options_(std::move(options)) {
  if (options_.group) meeting_ = latest_meeting(options_.group->name);
}

Download Alarm::summed(const GroupOptions& group, std::span<const int64_t> words) const {
  const at::Tensor tensor = upload(words, group.device_beside(model_device_));
  all_reduce(group, tensor, Reduction::kSum);
  return Download(tensor);
}

std::optional<record::StepRecord> Alarm::check(Lookout& lookout, bool may_ask,
                                               at::Device model_device) {
  if (!options_.group) return take_origin(lookout);
  const GroupOptions& group = *options_.group;
  model_device_ = model_device;
  std::optional<Download> answer = std::exchange(answer_, std::nullopt);
  if (answer && awaited(*answer).front() > 0) return elect(group, lookout);
  if (!may_ask && !options_.sync) return std::nullopt;

  Download asked = summed(group, std::array<int64_t, 1>{lookout.origin() ? 1 : 0});
  if (group.device.is_cuda() && !options_.sync) {
    answer_ = std::move(asked);
    return std::nullopt;
  }
  return awaited(asked).front() > 0 ? elect(group, lookout) : std::nullopt;
}

std::optional<record::StepRecord> Alarm::check_at_end(Lookout& lookout) const {
  if (!options_.group) return take_origin(lookout);
  if (options_.sync) return std::nullopt;  // every step has been checked
  const auto [own, line] = take_ballot(lookout);
  const std::string note = std::string(reinterpret_cast<const char*>(&own), sizeof(own)) + line;
  try {
    const std::string result = adjourn(options_.group->name, meeting_, note, elect_from_notes);
    return result.empty() ? std::nullopt : record::parse_step(result);
  } catch (const std::exception&) {
    return std::nullopt;  // the group or its store is gone, and each rank has warned of its own
  }
}

// Each rank fills its own part of a table of zeros, so a sum gathers or broadcasts.
std::optional<record::StepRecord> Alarm::elect(const GroupOptions& group, Lookout& lookout) const {
  // The rank that said yes may only have inherited the value.
  lookout.wait_for_all();
  const auto [own, line] = take_ballot(lookout);

  std::vector<int64_t> table(own.size() * options_.group_size);
  std::ranges::copy(own, &table[own.size() * options_.group_rank]);
  Download filled = summed(group, table);
  std::vector<Ballot> ballots(options_.group_size);
  std::memcpy(ballots.data(), awaited(filled).data(), table.size() * sizeof(int64_t));

  const size_t winner = winner_of(ballots);
  const auto bytes = static_cast<size_t>(ballots[winner].back());
  std::vector<int64_t> words(ceil_div(bytes, sizeof(int64_t)));
  if (std::cmp_equal(winner, options_.group_rank)) std::memcpy(words.data(), line.data(), bytes);
  Download text = summed(group, words);
  return elected(ballots, {reinterpret_cast<const char*>(awaited(text).data()), bytes});
}

}  // namespace dlinspect::capture
