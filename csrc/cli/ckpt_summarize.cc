// dlinspect ckpt-summarize PATH
#include <fmt/format.h>

#include <cmath>
#include <cstdio>
#include <memory>

#include "csrc/checkpoint/checkpoint.h"
#include "csrc/checkpoint/tree.h"
#include "csrc/cli/output.h"
#include "csrc/cli/typed_options.h"
#include "csrc/errors.h"

namespace dlinspect::cli {
namespace {

using checkpoint::Contents;
using checkpoint::Tensor;
using checkpoint::Total;

struct SummaryOptions {
  std::string path;
  std::optional<int64_t> depth;
  bool all = false;
  bool json = false;
};

struct Totals {
  std::map<checkpoint::Role, Total> by_role;
  std::map<std::string, Total> by_dtype;

  explicit Totals(const Contents& contents) {
    for (const Tensor& tensor : contents.tensors) {
      by_role[tensor.role].add(tensor);
      by_dtype[tensor.dtype].add(tensor);
    }
  }
};

// The keys are distinct, and looking each one up first would take quadratic time.
void append(Json& object, std::string_view key, const Total& total) {
  object.get_ref<Json::object_t&>().emplace_back(std::string(key),
                                                 Json{{"tensors", total.tensors},
                                                      {"elements", std::llround(total.elements)},
                                                      {"bytes", total.bytes}});
}

Json to_json(const Contents& contents, size_t depth) {
  Json tensors = Json::array();
  for (const Tensor& tensor : contents.tensors) {
    tensors.push_back({{"name", tensor.name},
                       {"shape", tensor.shape},
                       {"dtype", tensor.dtype},
                       {"bytes", tensor.bytes},
                       {"device", text_or_null(tensor.device)},
                       {"role", name_of(tensor.role)},
                       {"shares_storage_with", text_or_null(tensor.shares_with)}});
  }
  Json values = Json::array();
  for (const auto& [name, text] : contents.items)
    values.push_back({{"name", name}, {"text", text}});
  Json by_role = Json::object();
  Json by_dtype = Json::object();
  Json by_prefix = Json::object();
  const Totals totals(contents);
  for (const auto& [role, total] : totals.by_role) append(by_role, name_of(role), total);
  for (const auto& [dtype, total] : totals.by_dtype) append(by_dtype, dtype, total);
  for (const auto& [prefix, total] : checkpoint::Tree(contents).totals(depth))
    append(by_prefix, prefix, total);
  Json json = {{"format", contents.format},
               {"files", contents.files},
               {"file_bytes", contents.file_bytes},
               {"total_bytes", contents.total_bytes},
               {"unviewed_bytes", contents.unviewed_bytes},
               {"by_role", by_role},
               {"by_dtype", by_dtype},
               {"by_prefix", by_prefix},
               {"unknown_classes", contents.unknown_classes},
               {"problems", contents.problems},
               {"warnings", contents.warnings},
               {"values", std::move(values)}};
  json["tensors"] = std::move(tensors);
  return json;
}

void print_totals(const Contents& contents) {
  Table table("lrrr");
  table.add_header({"", "tensors", "elements", "size"});
  const auto add = [&table](std::string_view label, const Total& total) {
    table.add_row({printable(label), format_count(total.tensors), format_amount(total.elements),
                   format_bytes(total.bytes)});
  };
  const Totals totals(contents);
  for (const auto& [role, total] : totals.by_role) add(name_of(role), total);
  table.add_row({});
  for (const auto& [dtype, total] : totals.by_dtype) add(dtype, total);
  fmt::print("\n{}", table.render());
}

void print_text(const Contents& contents, const SummaryOptions& options) {
  fmt::print("{}",
             checkpoint::Tree(contents).render(options.depth.value_or(INT64_MAX), !options.all));
  if (!contents.tensors.empty()) print_totals(contents);
  fmt::print("\n{} in {}, with shared storage once; {}, {} in {}\n",
             format_bytes(contents.total_bytes), count_of(std::ssize(contents.tensors), "tensor"),
             contents.format, format_bytes(contents.file_bytes), count_of(contents.files, "file"));
  if (contents.unviewed_bytes > 0) {
    fmt::print("{} of that lies outside every tensor: a view was saved with its whole storage\n",
               format_bytes(contents.unviewed_bytes));
  }
  Words classes;
  for (const std::string& name : contents.unknown_classes) classes.push_back(printable(name));
  constexpr size_t kListedClasses = 30;
  if (!classes.empty())
    fmt::print("Other classes and functions in it: {}\n", list_some(classes, kListedClasses));
  print_warnings(contents.warnings);
  if (contents.problems.size() == 1) return;
  for (const std::string& problem : contents.problems) {
    fmt::print("{} {}\n", styled("problem:", Style::kRed), problem);
  }
}

void run(const SummaryOptions& options) {
  const Contents contents = checkpoint::read_checkpoint(options.path);
  constexpr int64_t kUsualPrefixDepth = 2;
  if (options.json) {
    print_json(to_json(contents, options.depth.value_or(kUsualPrefixDepth)));
  } else {
    print_text(contents, options);
  }
  if (contents.problems.empty()) return;
  std::fflush(stdout);
  const int64_t more = std::ssize(contents.problems) - 1;
  throw InputError(contents.problems.front() +
                   (more > 0 ? " (and " + count_of(more, "more problem") + ")" : ""));
}

Command describe_ckpt_summarize() {
  const auto options = std::make_shared<SummaryOptions>();
  return {
      .name = "ckpt-summarize",
      .summary = "List a checkpoint's tensors from its headers, without running its pickle",
      .example = "dlinspect ckpt-summarize checkpoints/step-1000 --depth 2",
      .options = {path_option("PATH", "PATH",
                              "A torch.save or safetensors file, an index of shards, or a folder",
                              options->path, true),
                  parsed("--depth", "COUNT", "Give totals for names of up to this many words",
                         options->depth, parse_size),
                  {"--all", "List every layer, also those that are alike", &options->all},
                  json_option(options->json)},
      .run = [options] { run(*options); }};
}

const Registration kCkptSummarize(describe_ckpt_summarize);

}  // namespace
}  // namespace dlinspect::cli
