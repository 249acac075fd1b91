#include "csrc/throughput/utilisation.h"

#include <fmt/format.h>

#include <cmath>
#include <tuple>

#include "csrc/errors.h"
#include "csrc/model/catalog.h"
#include "csrc/text/numbers.h"

namespace dlinspect::throughput {
namespace {

using model::Precision;

bool differs(double a, double b, double tolerance) { return std::abs(a / b - 1) > tolerance; }

std::string_view capitals_of(Precision low) { return low == Precision::kFp4 ? "FP4" : "FP8"; }

void warn_of_timing(const Log& log, Words& warnings) {
  const Timing& timing = log.timing;
  const double clock_s = timing.clock_step_s.value_or(timing.step_s);
  if (timing.moving_mean_steps > 1) {
    warnings.push_back(fmt::format(
        "the logged step time is a moving mean over {} steps, which carries earlier steps into the "
        "window; timestamps give {} for it",
        timing.moving_mean_steps, format_seconds(clock_s)));
  } else if (differs(clock_s, timing.step_s, 0.05) &&
             std::abs(clock_s - timing.step_s) * timing.window_steps > 2) {
    warnings.push_back(fmt::format(
        "timestamps give {} a step in the window, not the logged {}: the log's timer misses "
        "pauses, or is a moving mean",
        format_seconds(clock_s), format_seconds(timing.step_s)));
  } else if (log.format == Format::kNemo) {
    warnings.emplace_back(
        "NeMo logs a moving mean if its buffer_size is above 1, which hides "
        "stalls; its DLLogger file has exact timestamps");
  }
  if (!timing.longest_stalls.empty()) {
    const Stall& worst = timing.longest_stalls.front();
    warnings.push_back(fmt::format(
        "{} cost {}; the longest is step {}, with {}", count_of(timing.stall_count, "stall"),
        format_seconds(timing.stalled_s), worst.step, format_seconds(worst.seconds)));
  }
  if (differs(timing.step_s, timing.median_s, 0.05)) {
    warnings.push_back(
        fmt::format("steps {} to {} take {}, but the run's median is {}; choose "
                    "others with --start_step and --end_step",
                    timing.first_step, timing.last_step, format_seconds(timing.step_s),
                    format_seconds(timing.median_s)));
  }
  if (timing.steps == 1 && log.format != Format::kRecord) {
    warnings.emplace_back("the log has one timed step, which includes the warm-up");
  }
}

void warn_of_lines(const Log& log, Words& warnings) {
  if (log.damaged_lines > 0) {
    warnings.push_back("left out " + count_of(log.damaged_lines, "cut or damaged line"));
  }
  if (log.non_finite_lines > 0) {
    warnings.push_back(fmt::format("NaN or infinity in {}; a step time that is one is left out",
                                   count_of(log.non_finite_lines, "line")));
  }
  if (log.skipped_steps > 0) {
    warnings.push_back(
        fmt::format("skipped iterations in {}; those run no optimizer step and train "
                    "nothing",
                    count_of(log.skipped_steps, "line")));
  }
}

class Calculation {
 public:
  Calculation(const Log& log, const Given& given) : log_(log), given_(given) {}

  Utilisation run() {
    result_.batch = choose(given_.batch, Setting::kBatch, "--batch_size");
    result_.accelerators =
        choose(given_.accelerators, Setting::kAccelerators, "--num_accelerators");
    result_.seq_len = choose(given_.seq_len, Setting::kSeqLen, "--seq_len");
    count_flops();
    find_peak();
    find_rates();
    warn_of_timing(log_, result_.warnings);
    warn_of_lines(log_, result_.warnings);
    return std::move(result_);
  }

 private:
  void warn(std::string message) { result_.warnings.push_back(std::move(message)); }

  void lack(std::string_view what) {
    result_.missing += fmt::format("{}{}", result_.missing.empty() ? "" : "; ", what);
  }

  [[nodiscard]] bool has_peer_flops() const {
    return given_.flops_per_sample || !given_.model_type.empty();
  }

  std::optional<int64_t> choose(std::optional<int64_t> given, Setting setting,
                                std::string_view flag) {
    const std::optional<double> in_window = setting == Setting::kBatch ? log_.timing.batch
                                            : setting == Setting::kAccelerators
                                                ? log_.timing.accelerators
                                                : std::nullopt;
    const std::optional<int64_t> logged =
        in_window ? std::llround(*in_window) : log_.settings.count(setting);
    if (logged && !given && setting == Setting::kAccelerators && log_.timing.is_resized) {
      warn(
          fmt::format("the job is resized inside the window, so its mean of {} accelerators is "
                      "used; choose other steps with --start_step and --end_step",
                      *logged));
    } else if (logged && !given && !in_window && log_.settings.varies(setting)) {
      warn(
          fmt::format("the log has several values for {}, and the last, {}, is used; pass the "
                      "window's own",
                      flag, *logged));
    } else if (logged && given && given != logged) {
      warn(fmt::format("{} is {}, but the log says {}", flag, *given, *logged));
    }
    return given ? given : logged;
  }

  void compare_shapes(const model::Transformer& named, std::string_view name) {
    const int64_t layers = log_.settings.count(Setting::kLayers).value_or(named.layers);
    const int64_t hidden = log_.settings.count(Setting::kHidden).value_or(named.hidden);
    if (layers == named.layers && hidden == named.hidden) return;
    warn(fmt::format("{} has {} layers of width {}, but the log's model has {} of {}", name,
                     named.layers, named.hidden, layers, hidden));
  }

  void use_recipe() {
    const model::RecipeModel recipe = model::find_recipe_model(given_.model_type);
    result_.flops_per_sample = recipe.flops_per_sample;
    result_.convention =
        fmt::format("gpu-recipes' constant for {}: {} at {} tokens", given_.model_type,
                    describe(model::AttentionCount::kFull), recipe.seq_len);
    compare_shapes(recipe.shape, given_.model_type);
    const int64_t seq_len = result_.seq_len.value_or(recipe.seq_len);
    if (seq_len != recipe.seq_len) {
      warn(fmt::format(
          "the constant for {} holds at {} tokens, but this run has {}; pass --model in "
          "place of --model_type",
          given_.model_type, recipe.seq_len, seq_len));
    }
    result_.seq_len = seq_len;
  }

  void use_shape(model::Transformer shape, std::string_view origin) {
    if (!result_.seq_len) return lack("--seq_len");
    shape.vocabulary = given_.vocabulary.value_or(shape.vocabulary);
    if (shape.vocabulary == 0) {
      warn("the log gives no vocabulary size, so the head's FLOPs are left out; pass --vocab_size");
    }
    const model::Flops flops = model::flops_per_token(shape, *result_.seq_len, given_.attention);
    result_.flops_per_sample = flops.total() * *result_.seq_len;
    result_.convention = fmt::format("{}, for {}", describe(given_.attention), origin);
    // The forward pass is a third of the work, and the head's is not repeated.
    if (log_.settings.recomputes_layers()) recomputed_share_ = (1 - flops.head / flops.total()) / 3;
  }

  void count_flops() {
    if (given_.flops_per_sample) {
      result_.flops_per_sample = given_.flops_per_sample;
      result_.convention = "as given by --model_flops";
    } else if (!given_.model.empty()) {
      const model::Transformer shape = model::find_model(given_.model, result_.warnings);
      compare_shapes(shape, given_.model);
      use_shape(shape, given_.model);
    } else if (!given_.model_type.empty()) {
      use_recipe();
    } else if (const auto shape = log_.settings.transformer(result_.warnings)) {
      use_shape(*shape, "the model in the log");
    } else if (log_.flops_per_accelerator.weight() == 0) {
      lack("--model, --model_type or --model_flops");
    }
  }

  void find_peak() {
    const std::optional<Precision> low = log_.settings.low_precision();
    // process_training_results.py takes bf16 whatever the log says, and its flags keep its figures.
    result_.precision =
        given_.precision.value_or(low && !has_peer_flops() ? *low : Precision::kBf16);
    if (given_.peak_flops) {
      result_.peak_flops = given_.peak_flops;
      if (low && given_.precision != low) {
        warn(fmt::format(
            "the log says that the run uses {0}; check that --max_flops is the {0} peak",
            capitals_of(*low)));
      }
    } else if (given_.accelerator.empty()) {
      lack("--accelerator_type or --max_flops");
    } else {
      constexpr std::string_view kRemedy = "pass --max_flops";
      const model::Hardware hardware(given_.hardware_file);
      const model::Accelerator& device = hardware.accelerator(given_.accelerator, kRemedy);
      result_.peak_flops = device.peak_flops(result_.precision, kRemedy);
      if (low && result_.precision < *low) low_peak_ = device.peak[*low];
    }
  }

  void find_rates() {
    const double step_s = log_.timing.step_s;
    const auto& [batch, accelerators, seq_len] =
        std::tie(result_.batch, result_.accelerators, result_.seq_len);
    if (batch && seq_len) {
      result_.tokens_per_s = static_cast<double>(*batch) * *seq_len / step_s;
    } else if (log_.tokens.weight() > 0) {
      result_.tokens_per_s = log_.tokens.quantile(0.5) / step_s;
    }

    const bool names_a_model = has_peer_flops() || !given_.model.empty();
    if (result_.flops_per_sample && batch && accelerators) {
      result_.flops_per_s = *result_.flops_per_sample * *batch / (step_s * *accelerators);
    } else if (!names_a_model && log_.flops_per_accelerator.weight() > 0) {
      result_.flops_per_s = log_.flops_per_accelerator.quantile(0.5) / step_s;
      result_.convention = fmt::format("{}'s own count, from the log", name_of(log_.format));
    } else {
      if (!batch) lack("--batch_size");
      if (!accelerators) lack("--num_accelerators");
    }

    if (result_.flops_per_s && result_.peak_flops) {
      judge(*result_.flops_per_s / *result_.peak_flops, *result_.flops_per_s);
    } else if (names_a_model || given_.peak_flops || !given_.accelerator.empty()) {
      throw InputError("MFU needs what the log does not say: " + result_.missing);
    }
  }

  void judge(double mfu, double flops_per_s) {
    result_.mfu = mfu;
    result_.missing.clear();
    if (recomputed_share_ > 0) result_.hfu = mfu * (1 + recomputed_share_);
    if (mfu > 1) warn(above_peak_warning(mfu));
    if (const std::optional<Precision> low = log_.settings.low_precision(); low && low_peak_) {
      warn(fmt::format("the log says that the run uses {}, but this MFU is of the {} peak; {}",
                       capitals_of(*low), name_of(result_.precision),
                       *low_peak_ > 0 ? fmt::format("with --precision {} it is {}", name_of(*low),
                                                    format_percent(flops_per_s / *low_peak_))
                                      : fmt::format("check the accelerator, which has no {} peak",
                                                    capitals_of(*low))));
    }
  }

  const Log& log_;
  const Given& given_;
  Utilisation result_;
  double recomputed_share_ = 0;
  std::optional<double> low_peak_;  // if that is the one that should have been used
};

}  // namespace

Utilisation find_utilisation(const Log& log, const Given& given) {
  return Calculation(log, given).run();
}

double parse_peak(std::string_view typed) {
  constexpr double kMostTflops = 1e6;
  const double tflops = parse_grouped(typed);
  if (tflops > kMostTflops) {
    throw InputError(
        fmt::format("is in TFLOP/s, found {}; did you mean {:g}?", typed, tflops / 1e12));
  }
  return tflops * 1e12;
}

std::string above_peak_warning(double mfu) {
  return fmt::format(
      "an MFU of {} is over 100%, which is impossible. Likely causes: too few accelerators, a "
      "batch or a rate that is not in sequences, the wrong model, all of an MoE's experts counted, "
      "or FP8 against a 16-bit peak",
      format_percent(mfu));
}

}  // namespace dlinspect::throughput
