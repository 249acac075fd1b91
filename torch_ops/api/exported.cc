#include "torch_ops/api/exported.h"

#include <algorithm>

#include "csrc/capture/manifest.h"
#include "csrc/capture/readout.h"
#include "csrc/errors.h"
#include "torch_ops/api/op_calls.h"
#include "torch_ops/ops/arguments.h"

namespace dlinspect {
namespace {

void clear(const at::Tensor& state, const StateSpec& spec) {
  const at::Tensor fresh = state.cpu().clone();
  spec.initialize(fresh.data_ptr<int64_t>());
  state.copy_(fresh);
}

void read_model(const std::map<std::string, at::Tensor>& tensors, const std::string& prefix,
                const at::Tensor& manifest, bool reset, record::StepRecord& step) {
  const at::Tensor bytes = manifest.to(at::kCPU, at::kByte).contiguous();
  const std::string_view text(static_cast<const char*>(bytes.const_data_ptr()), bytes.numel());
  for (const capture::ExportedSlot& slot : capture::parse_manifest(text)) {
    const auto found = tensors.find(prefix + slot.path);
    // Exporters drop the tensors of layers that are never called.
    if (found == tensors.end()) continue;
    at::Tensor state = found->second;
    if (slot.tensor == "weight") {
      state = call::new_state(slot.stats, found->second.device());
      call::observe(found->second, state, false);
    }
    if (auto record = read_slot(slot.layer, slot.tensor, state, slot.stats, reset)) {
      step.slots.push_back(std::move(*record));
    }
  }
}

}  // namespace

std::optional<record::SlotRecord> read_slot(const std::string& layer, const std::string& tensor,
                                            const at::Tensor& state,
                                            const std::vector<std::string>& stats, bool reset) {
  const at::Tensor host = state.cpu();
  const StateSpec spec = ops::spec_of_host_state(host);
  const auto* words = host.const_data_ptr<int64_t>();
  if (load_summary(words).count == 0) return std::nullopt;

  StateSpec needed = spec;
  const std::vector<StatRef> refs = ops::track_names(stats, needed, true);
  TORCH_CHECK_VALUE(needed.needs == spec.needs, "the state of ", tensor, " of ", layer,
                    " does not track the statistics listed for it; export the model again");
  record::SlotRecord record{layer, tensor, {}, {}};
  for (size_t i = 0; i < refs.size(); ++i) {
    if (refs[i].kind == StatKind::kHistogram) {
      record.histogram = capture::read_histogram(words, spec.shape());
    } else {
      record.values.push_back({stats[i], evaluate(refs[i], words), std::nullopt});
    }
  }
  if (reset) clear(state, spec);
  return record;
}

record::StepRecord read_exported_tensors(const std::map<std::string, at::Tensor>& tensors,
                                         bool reset) {
  record::StepRecord step;
  bool has_manifest = false;
  for (const auto& [name, tensor] : tensors) {
    if (!name.ends_with(capture::kManifestBuffer)) continue;
    has_manifest = true;
    const std::string prefix = name.substr(0, name.size() - capture::kManifestBuffer.size());
    read_model(tensors, prefix, tensor, reset, step);
  }
  if (!has_manifest) {
    throw InputError(
        "this model carries no statistics; export what dlinspect.for_export(model, config) "
        "returns, and do not freeze it");
  }
  return step;
}

}  // namespace dlinspect
