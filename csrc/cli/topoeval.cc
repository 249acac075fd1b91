// dlinspect topoeval [PREFIX] -t T -p P -d D
#include <memory>

#include "csrc/cli/output.h"
#include "csrc/cli/output_files.h"
#include "csrc/cli/topology_options.h"
#include "csrc/cli/topology_output.h"
#include "csrc/cli/typed_options.h"
#include "csrc/errors.h"

namespace dlinspect::cli {
namespace {

void run(const TopologyOptions& options) {
  constexpr size_t kWorstShown = 8;
  if (options.pod_prefix.empty() && options.hosts.empty()) {
    throw InputError(
        "no job is named; give --topology FILE and --hosts FILE, or a pod name prefix");
  }
  const topology::Layout layout(options.degrees);
  Words warnings;
  const topology::Cluster cluster = options.load_cluster(warnings);
  const topology::Network& network = cluster.network();
  const topology::Placement placement =
      topology::judge_placement(network, layout, options.load_job(cluster, layout, warnings),
                                /*is_assigned=*/false, warnings);
  if (options.json) return print_evaluation_json(network, placement, warnings);

  warn_on_stderr(warnings);
  write_output("-", topology::describe_cost(placement) + '\n');
  print_rows(topology::ring_rows(network, placement));
  print_rows(topology::axis_rows(placement));
  print_rows(topology::worst_rows(network, placement, kWorstShown));
}

Command describe_topoeval() {
  const auto options = std::make_shared<TopologyOptions>();
  return {.name = "topoeval",
          .summary = "Score how far a job's traffic travels over the network",
          .example =
              "dlinspect topoeval --topology topology.conf --hosts hostfile -t 8 -p 2 -d 4\n"
              "  dlinspect topoeval my-job -t 8 -p 2 -d 4",
          .options = options->with(
              {options->pod_prefix_option(),
               path_option("--hosts", "FILE", "The job's hosts in rank order", options->hosts)},
              /*needs_degrees=*/true),
          .run = [options] { run(*options); }};
}

const Registration kTopoeval(describe_topoeval);

}  // namespace
}  // namespace dlinspect::cli
