// What an exported model carries beside its states: which buffer holds which slot. It is stored in
// a buffer too, as JSON, since that is what every exporter saves.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "csrc/text/words.h"

namespace dlinspect::capture {

inline constexpr std::string_view kManifestBuffer = "dlinspect_manifest";

struct ExportedSlot {
  std::string layer;
  std::string tensor;
  std::string path;  // from the manifest's module to the state, or for a weight to the parameter
  Words stats;
};

std::string format_manifest(const std::vector<ExportedSlot>& slots);

// Throws InputError for one that is damaged or of a newer version.
std::vector<ExportedSlot> parse_manifest(std::string_view text);

}  // namespace dlinspect::capture
