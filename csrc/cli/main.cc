#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>

#include "csrc/cli/commands.h"
#include "csrc/errors.h"
#include "csrc/text/words.h"
#include "csrc/version.h"

namespace dlinspect::cli {
namespace {

constexpr int kBadInput = 2;

// CLI11 would only say that a subcommand is required.
void check_subcommand(const CLI::App& app, std::string_view word) {
  Words names;
  for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
  if (word.starts_with('-') || std::ranges::count(names, word) > 0) return;
  throw InputError(fmt::format("unknown command {}; {}", quote(word), suggest(word, names)));
}

int run(int argc, char** argv) {
  CLI::App app("Inspects PyTorch training runs.", "dlinspect");
  app.set_version_flag("--version", fmt::format("dlinspect {}", kVersion));
  app.require_subcommand(1);
  add_check(app);
  try {
    if (argc > 1) check_subcommand(app, argv[1]);
    app.parse(argc, argv);
    return 0;
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    const auto used = app.get_subcommands();
    fmt::print(stderr, "{}; see dlinspect {}--help\n", error.what(),
               used.empty() ? "" : used.front()->get_name() + " ");
  } catch (const InputError& error) {
    fmt::print(stderr, "{}\n", error.what());
  }
  return kBadInput;
}

}  // namespace
}  // namespace dlinspect::cli

int main(int argc, char** argv) {
  try {
    return dlinspect::cli::run(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "dlinspect failed: %s\n", error.what());
    return 1;
  }
}
