#include "csrc/throughput/line_parser.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>

#include "csrc/errors.h"
#include "csrc/throughput/scan.h"

namespace dlinspect::throughput {
namespace {

constexpr double kLargestStep = 1e15;
constexpr double kLongestSeconds = 1e12;
constexpr double kLaunchSpreadSeconds = 10;
constexpr size_t kMostEpochs = size_t{1} << 16;
constexpr std::string_view kNemoTime = "train_step_timing in s";
constexpr std::array<std::string_view, 5> kDlloggerTimes = {kNemoTime, "took", "step_time",
                                                            "train_step_time", "iteration_time"};

std::optional<double> number_in(std::string_view value) {
  value = unquoted(value);
  const std::optional<double> number = take_number(value);
  return value.empty() ? number : std::nullopt;
}

// A number that one of `ends` follows, and that therefore was not cut.
std::optional<double> whole_number(std::string_view text, std::string_view ends) {
  const std::optional<double> number = take_number(text);
  return !text.empty() && ends.find(text.front()) != std::string_view::npos ? number : std::nullopt;
}

// The last `2024-05-26 03:20:38` in the text, in seconds.
double date_in(std::string_view text) {
  constexpr std::string_view kShape = "0000-00-00 00:00:00";
  for (size_t end = text.size(); end >= kShape.size(); --end) {
    const std::string_view date = text.substr(end - kShape.size(), kShape.size());
    const auto fits = [](char c, char shape) {
      return shape == '0' ? is_digit(c) : c == shape || (shape == ' ' && c == 'T');
    };
    if (!std::ranges::equal(date, kShape, fits)) continue;
    const auto two = [date](size_t at) { return 10 * (date[at] - '0') + (date[at + 1] - '0'); };
    const std::chrono::sys_days day = std::chrono::year(100 * two(0) + two(2)) / two(5) / two(8);
    return 86400.0 * day.time_since_epoch().count() + 3600 * two(11) + 60 * two(14) + two(17);
  }
  return kUnknown;
}

// A date, a time of day or a count of seconds, with or without brackets.
bool is_timestamp(std::string_view word) {
  constexpr size_t kEpochDigits = 10;
  if (word.starts_with('[')) word.remove_prefix(1);
  word = word.substr(0, word.find(']'));
  if (word.ends_with(':')) word.remove_suffix(1);
  const auto is_of_time = [](char c) {
    return is_digit(c) || std::string_view("-:.,/+_TZ").find(c) != std::string_view::npos;
  };
  if (word.empty() || !is_digit(word.front()) || !std::ranges::all_of(word, is_of_time)) {
    return false;
  }
  const auto dots = std::ranges::count(word, '.');
  return dots == 1 || (dots == 0 && (word.size() >= kEpochDigits || contains(word, ":")));
}

// `3: `, `node-7: `, `[default0]:` or `[pod/worker-1/main] ` at the front, or behind a timestamp.
std::string_view writer_of(std::string_view line) {
  constexpr size_t kLongest = 200;
  line = trimmed(line).substr(0, kLongest);
  std::string_view word = line.substr(0, line.find(' '));
  while (is_timestamp(word)) {
    line = trimmed(line.substr(word.size()));
    word = line.substr(0, line.find(' '));
  }
  if (word.starts_with('[')) return word.substr(0, word.find(']') + 1);
  return word.ends_with(':') ? word : "";
}

// The number that ends the text, which may have spaces after it.
std::optional<double> last_number(std::string_view text) {
  text = trimmed(text);
  return number_in(text.substr(text.find_last_not_of(kDigits) + 1));
}

double batch_after(std::string_view line, std::string_view marker) {
  const double batch = whole_number(after(line, marker).value_or(""), "|").value_or(0);
  return batch >= 1 && batch <= kLargestStep ? batch : kUnknown;
}

bool has_bad_loss(std::string_view line, std::string_view marker) {
  return !std::isfinite(number_after(line, marker).value_or(0));
}

}  // namespace

bool LineParser::damaged() {
  ++log_.damaged_lines;
  return true;
}

void LineParser::add(Format format, std::optional<double> step, StepLine line) {
  if (!step || !(*step >= 0 && *step <= kLargestStep)) {
    damaged();
    return;
  }
  // A DLLogger record without a time may stand in a console log that has times of its own.
  if (format != Format::kDllogger || !std::isnan(line.seconds)) format_ = format;
  log_.format = format;
  line.step = std::llround(*step);
  if (!(line.seconds > 0 && line.seconds < kLongestSeconds)) line.seconds = kUnknown;
  if (!(std::abs(line.clock) < kLongestSeconds)) line.clock = kUnknown;
  if (std::isnan(line.batch))
    line.batch = log_.settings.batch() > 0 ? log_.settings.batch() : kUnknown;
  line.accelerators = log_.settings.accelerators();
  ++step_lines_;
  timeline_.add(line);
}

// Counters that start again with each epoch are laid end to end.
double LineParser::step_in_run(double epoch, double step) {
  if (!std::isfinite(epoch) || !std::isfinite(step)) return kUnknown;
  if (steps_before_epoch_.size() > kMostEpochs)
    steps_before_epoch_.erase(steps_before_epoch_.begin());
  auto known = steps_before_epoch_.find(epoch);
  if (known == steps_before_epoch_.end()) {
    const bool is_next =
        !steps_before_epoch_.empty() && steps_before_epoch_.rbegin()->first < epoch;
    const bool starts_again = is_next && step <= last_step_in_run_;
    known = steps_before_epoch_.emplace(epoch, starts_again ? last_step_in_run_ + (step == 0) : 0)
                .first;
  }
  return last_step_in_run_ = known->second + step;
}

void LineParser::note_rates(double seconds, std::optional<double> tflops,
                            std::optional<double> tokens) {
  const auto note = [](Distribution& amounts, double amount) {
    // A step's work hardly varies, so the first steps are enough.
    constexpr double kEnough = 1000;
    if (amount > 0 && std::isfinite(amount) && amounts.weight() < kEnough) amounts.add(amount, 1);
  };
  note(log_.flops_per_accelerator, 1e12 * tflops.value_or(0) * seconds);
  note(log_.tokens, tokens.value_or(0));
}

// A number, [epoch, step] or [epoch, step, total]. The rest are summaries.
std::optional<double> LineParser::dllogger_step(std::string_view step) {
  if (!step.starts_with('[')) return step.starts_with('"') ? std::nullopt : number_in(step);
  step.remove_prefix(1);
  const std::optional<double> epoch = take_number(step);
  if (!epoch || !step.starts_with(',')) return std::nullopt;
  step.remove_prefix(1);
  const std::optional<double> in_epoch = take_number(step);
  return in_epoch ? std::optional(step_in_run(*epoch, *in_epoch)) : std::nullopt;
}

bool LineParser::parse_dllogger(std::string_view line) {
  const std::optional<std::string_view> json = after_last(line, "DLLL ");
  if (!json) return false;
  what_else_ =
      "it is a DLLogger file, but no two records count training steps (is it an inference "
      "log, or did the job stop before its first step?)";
  std::string_view step;
  std::string_view data;
  double elapsed_s = kUnknown;
  StepLine result{.writer = writer_of(line), .clock_is_exact = true};
  const bool is_whole =
      for_each_member(trimmed(*json), [&](std::string_view key, std::string_view value) {
        if (key == "step") step = value;
        if (key == "data") data = value;
        if (key == "timestamp") result.clock = number_in(value).value_or(kUnknown);
        if (key == "elapsedtime") elapsed_s = number_in(value).value_or(kUnknown);
      });
  if (!is_whole) return damaged();
  // The elapsed time of a host that lags also falls, but it was launched with the others.
  const double launch = result.clock - elapsed_s;
  const bool is_same_launch = std::abs(launch - last_launch_) < kLaunchSpreadSeconds;
  if (result.writer.empty() && elapsed_s < last_elapsed_s_ && !is_same_launch) {
    timeline_.mark_restart();
  }
  if (!std::isnan(launch)) last_launch_ = launch;
  if (!std::isnan(elapsed_s)) last_elapsed_s_ = elapsed_s;
  if (std::isnan(result.clock)) result.clock = elapsed_s;

  if (step == "\"PARAMETER\"") {
    for_each_member(data, [this](std::string_view key, std::string_view value) {
      log_.settings.set(key, value);
    });
    return true;
  }
  bool is_training = false;
  bool is_validation = false;
  bool has_bad_value = false;
  for_each_member(data, [&](std::string_view key, std::string_view value) {
    has_bad_value |= value == "NaN" || value.ends_with("Infinity");
    is_training |= key.starts_with("train") || key.starts_with("reduced_train");
    is_validation |= key.starts_with("val");
    if (std::isnan(result.seconds) && std::ranges::count(kDlloggerTimes, key) > 0) {
      result.seconds = number_in(value).value_or(kUnknown);
    }
  });
  if (is_validation && !is_training) return true;
  if (const std::optional<double> number = dllogger_step(step)) {
    log_.non_finite_lines += has_bad_value ? 1 : 0;
    add(Format::kDllogger, number, result);
  }
  return true;
}

bool LineParser::parse_record(std::string_view line) {
  if (!line.starts_with('{')) return false;
  if (!format_ && !contains(line, "\"dlinspect-record\"")) return false;
  bool is_header = false;
  std::optional<double> step;
  StepLine result{.clock_is_exact = true};
  const bool is_whole = for_each_member(line, [&](std::string_view key, std::string_view value) {
    is_header |= key == "format";
    if (key == "step") step = number_in(value);
    if (key == "time") result.clock = number_in(value).value_or(kUnknown);
    if (key == "world_size") log_.settings.set(Setting::kAccelerators, value);
  });
  if (!is_whole) return damaged();
  if (is_header) {
    format_ = Format::kRecord;
    what_else_ = "it is a dlinspect record, which needs two logged steps for a time";
    timeline_.mark_restart();
    has_new_header_ = true;
  } else if (has_new_header_ || step.value_or(0) > timeline_.last_step().value_or(-1)) {
    // A later line about an earlier step is no restart here: a header marks those.
    has_new_header_ = false;
    add(Format::kRecord, step, result);
  }
  return true;
}

bool LineParser::parse_megatron(std::string_view line) {
  constexpr std::string_view kMarker = "elapsed time per iteration (";
  const std::optional<std::string_view> rest = after_last(line, kMarker);
  if (!rest) return false;
  const std::string_view head = line.substr(0, line.size() - rest->size() - kMarker.size());
  const std::string_view counter = after_last(head, "iteration ").value_or("");
  const bool is_ms = rest->starts_with("ms):");
  if (!is_ms && !rest->starts_with("s):")) return damaged();
  const std::optional<double> time = whole_number(rest->substr(is_ms ? 4 : 3), "|/");
  if (!time) return damaged();

  const double seconds = *time / (is_ms ? 1000 : 1);
  log_.non_finite_lines += !std::isfinite(seconds) || has_bad_loss(*rest, "lm loss:") ? 1 : 0;
  log_.skipped_steps += number_after(*rest, "skipped iterations:").value_or(0) > 0 ? 1 : 0;
  if (const auto tflops = after(*rest, "(TFLOP/s/GPU):")) {
    note_rates(seconds, whole_number(*tflops, "|"), std::nullopt);
  }
  add(Format::kMegatron, whole_number(counter, "/|"),
      {.seconds = seconds,
       .clock = date_in(head.substr(0, head.size() - counter.size())),
       .batch = batch_after(*rest, "global batch size:"),
       .writer = writer_of(line),
       .is_mean = true});
  return true;
}

bool LineParser::parse_nemo(std::string_view line, bool is_whole) {
  std::optional<std::string_view> rest = after_last(line, kNemoTime);
  if (!rest || !(rest->starts_with(':') || rest->starts_with('='))) return false;
  const bool is_bar = rest->starts_with('=');
  rest->remove_prefix(1);
  std::optional<double> seconds = whole_number(*rest, is_bar ? ",]" : "|");
  if (!seconds && !is_bar && is_whole) seconds = number_in(*rest);
  if (!seconds) return damaged();
  log_.non_finite_lines += std::isfinite(*seconds) ? 0 : 1;

  std::optional<std::string_view> counter = after_last(line, is_bar ? "Epoch " : "Training epoch ");
  const std::string_view fields = counter.value_or(line);
  if (!counter && is_bar) return true;  // the bar of a validation
  const double epoch = counter ? take_number(*counter).value_or(0) : 0;
  std::optional<double> step = last_number(fields.substr(0, fields.find('/')));
  if (step) step = step_in_run(epoch, *step);
  // The global step is the better counter, unless it was rounded to something like 1.235e+04.
  if (const auto global = after(fields, "global_step:")) {
    const std::string_view digits = trimmed(global->substr(0, global->find('|')));
    if (!step || !contains(digits, "e")) step = number_in(digits);
  }
  add(Format::kNemo, step,
      {.seconds = *seconds,
       .clock = date_in(line.substr(0, line.size() - fields.size())),
       .batch = batch_after(fields, "global_batch_size:"),
       .writer = writer_of(line),
       .is_redrawn = is_bar});
  return true;
}

bool LineParser::parse_maxtext(std::string_view line) {
  const std::optional<std::string_view> rest = after_last(line, "completed step:");
  if (!rest) return false;
  const auto field = [&rest](std::string_view marker) {
    return whole_number(after(*rest, marker).value_or(""), ",");
  };
  const std::optional<double> seconds = field("seconds:");
  if (!seconds) return damaged();
  log_.non_finite_lines += !std::isfinite(*seconds) || has_bad_loss(*rest, " loss:") ? 1 : 0;
  note_rates(*seconds, field("TFLOP/s/device:"), field("total_weights:"));
  add(Format::kMaxText, whole_number(*rest, ","),
      {.seconds = *seconds,
       .clock = date_in(line.substr(0, line.size() - rest->size())),
       .writer = writer_of(line)});
  return true;
}

void LineParser::parse_setting(std::string_view line) {
  Settings& settings = log_.settings;
  const auto first_word = [](std::string_view text) {
    text = trimmed(text);
    return text.substr(0, text.find_first_of(",) "));
  };
  if (const auto dots = after(line, " ...")) {
    // Megatron-LM's `  hidden_size ......... 8192`.
    const std::string_view name = line.substr(0, line.size() - dots->size() - 4);
    settings.set(name.substr(name.find_last_of(" :") + 1), after(*dots, " ").value_or(""));
  } else if (const auto size = after(line, "size: ")) {
    if (const auto world = after(line, "using world size:")) {
      settings.set(Setting::kAccelerators, first_word(*world));
      timeline_.mark_restart();
      what_else_ = "it is a Megatron-LM log that ends before its first iteration";
    } else if (const auto padded = after(*size, "dummy tokens (new size:")) {
      settings.set(Setting::kPaddedVocabulary, first_word(*padded));
    }
  }
  if (format_) return;
  if (const auto parameter = after(line, "Config param ")) {
    settings.set(parameter->substr(0, parameter->find(':')), after(*parameter, ":").value_or(""));
  } else if (const auto devices = after(line, "Num_devices:")) {
    settings.set(Setting::kAccelerators, first_word(*devices));
  } else if (line.starts_with("DLL ") && what_else_.empty()) {
    what_else_ = "it is DLLogger's console output; pass the JSON file, whose lines begin with DLLL";
  }
}

void LineParser::parse(std::string_view line, bool is_whole) {
  // No line of interest is shorter.
  constexpr size_t kShortest = 14;
  if (line.size() < kShortest) return;
  const bool is_known = (may_be(Format::kRecord) && parse_record(line)) ||
                        (may_be(Format::kDllogger) && parse_dllogger(line)) ||
                        (may_be(Format::kMegatron) && parse_megatron(line)) ||
                        (may_be(Format::kNemo) && parse_nemo(line, is_whole)) ||
                        (may_be(Format::kMaxText) && parse_maxtext(line));
  if (!is_known && is_whole && may_be(Format::kMegatron)) parse_setting(line);
}

Log LineParser::finish(std::string_view name) {
  const std::optional<Timing> timing = timeline_.finish();
  if (!timing) {
    throw InputError(fmt::format(
        "{}: holds no step times: {}", name,
        !what_else_.empty() ? what_else_
        : step_lines_ + log_.damaged_lines > 0
            ? "every line that should have one is cut short or not finite"
            : "expected a DLLogger, Megatron-LM, NeMo or MaxText log, or a dlinspect record"));
  }
  if (timing->window_steps == 0) {
    throw InputError(fmt::format(
        "{}: no timed step lies between --start_step and --end_step; the log has steps {} to {}",
        name, timing->earliest_step, timing->latest_step));
  }
  log_.timing = *timing;
  return std::move(log_);
}

}  // namespace dlinspect::throughput
