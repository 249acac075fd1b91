// Each subcommand adds itself to the parser, with a callback that throws InputError on bad input.
#pragma once

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace dlinspect::cli {

void add_check(CLI::App& app);

}  // namespace dlinspect::cli
