// Plans from a table with the columns of data/published_runs.csv.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "csrc/planner/plan.h"

namespace dlinspect::planner {

struct Run {
  Plan plan;  // from the configuration columns alone
  std::string id;
  std::optional<double> measured_s;
  std::optional<double> measured_gib;
  std::string error;  // why the row has no plan
  Words warnings;
};

// Throws InputError if the file is no such table. A bad row is kept, with its error.
std::vector<Run> read_runs(const std::filesystem::path& file, const model::Hardware& hardware,
                           const Constants& constants);

}  // namespace dlinspect::planner
