#include "csrc/capture/manifest.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "csrc/errors.h"

namespace dlinspect::capture {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ExportedSlot, layer, tensor, path, stats)

namespace {

constexpr int kManifestVersion = 1;

}  // namespace

std::string format_manifest(const std::vector<ExportedSlot>& slots) {
  return nlohmann::json{{"version", kManifestVersion}, {"slots", slots}}.dump();
}

std::vector<ExportedSlot> parse_manifest(std::string_view text) {
  try {
    const nlohmann::json json = nlohmann::json::parse(text);
    if (json.at("version").get<double>() > kManifestVersion) {
      throw InputError("the model was exported by a newer dlinspect; upgrade to read it");
    }
    return json.at("slots").get<std::vector<ExportedSlot>>();
  } catch (const nlohmann::json::exception&) {
    throw InputError(
        fmt::format("the model's {} buffer is damaged; export it again", kManifestBuffer));
  }
}

}  // namespace dlinspect::capture
