#include "csrc/checkpoint/tree.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <tuple>

#include "csrc/text/numbers.h"
#include "csrc/text/table.h"

namespace dlinspect::checkpoint {
namespace {

using Node = Tree::Node;

// Further dots stay inside the last word, which bounds the recursion below.
constexpr size_t kDeepestName = 32;

Node& place(Node& root, std::string_view name, const Tensor* tensor) {
  Node* node = &root;
  for (size_t depth = 1; !name.empty(); ++depth) {
    const std::string_view word =
        name.substr(0, depth < kDeepestName ? name.find('.') : name.size());
    name.remove_prefix(std::min(word.size() + 1, name.size()));
    node = &node->children[word];
    if (tensor != nullptr) node->total.add(*tensor);
  }
  return *node;
}

bool are_alike(const Node& a, const Node& b) {
  const auto same_tensor = [](const Tensor* x, const Tensor* y) {
    return std::tie(x->shape, x->dtype, x->device, x->counted_bytes) ==
           std::tie(y->shape, y->dtype, y->device, y->counted_bytes);
  };
  const auto same_child = [](const auto& x, const auto& y) {
    return x.first == y.first && are_alike(x.second, y.second);
  };
  return std::ranges::equal(a.tensors, b.tensors, same_tensor) &&
         std::ranges::equal(a.items, b.items, {}, &Item::text, &Item::text) &&
         std::ranges::equal(a.children, b.children, same_child);
}

Words tensor_row(const std::string& label, const Tensor& tensor) {
  std::string remark = tensor.device == "cpu" ? "" : printable(tensor.device);
  if (!tensor.shares_with.empty()) {
    remark += fmt::format("{}shares storage with {}", remark.empty() ? "" : "; ",
                          printable(tensor.shares_with));
  }
  return {label, fmt::format("{} [{}]", printable(tensor.dtype), fmt::join(tensor.shape, ", ")),
          format_bytes(tensor.bytes), remark};
}

class Printer {
 public:
  Printer(size_t depth, bool fold) : depth_(depth), fold_(fold) {}

  std::string print(const Node& root) {
    if (!root.tensors.empty() || !root.items.empty()) add_own_rows(root, "(top level)");
    add_children(root, 0, 0);
    return table_.render();
  }

 private:
  void add_own_rows(const Node& node, const std::string& label) {
    for (const Tensor* tensor : node.tensors) table_.add_row(tensor_row(label, *tensor));
    for (const Item* item : node.items) table_.add_row({label, printable(item->text)});
  }

  void add_node(const Node* node, std::string label, size_t indent, size_t depth, bool is_run) {
    // A chain of only children is one line.
    while (!is_run && depth < depth_ && node->children.size() == 1 && node->tensors.empty() &&
           node->items.empty()) {
      label += "." + printable(node->children.begin()->first);
      node = &node->children.begin()->second;
      ++depth;
    }
    label.insert(0, 2 * indent, ' ');
    add_own_rows(*node, label);
    if (node->children.empty()) return;
    if (const Total& total = node->total; total.tensors > 0) {
      table_.add_row({styled(label, Style::kBold), count_of(total.tensors, "tensor"),
                      format_bytes(total.bytes), is_run ? "each" : ""});
    } else if (node->items.empty()) {
      table_.add_row({styled(label, Style::kBold)});
    }
    if (depth < depth_) add_children(*node, indent + 1, depth);
  }

  void add_children(const Node& node, size_t indent, size_t depth) {
    const auto end = node.children.end();
    for (auto first = node.children.begin(); first != end;) {
      auto last = first;
      int64_t count = 1;
      for (auto next = std::next(first);
           fold_ && next != end && is_digits(next->first) && is_digits(first->first) &&
           are_alike(first->second, next->second);
           last = next++) {
        ++count;
      }
      add_node(&first->second,
               count == 1 ? printable(first->first)
                          : fmt::format("{}..{} ({} alike)", first->first, last->first, count),
               indent, depth + 1, count > 1);
      first = std::next(last);
    }
  }

  const size_t depth_;
  const bool fold_;
  Table table_{"llrl"};
};

void add_totals(const Node& node, const std::string& prefix, size_t depth,
                std::vector<std::pair<std::string, Total>>& totals) {
  for (const auto& [word, child] : node.children) {
    if (depth == 0 || child.total.tensors == 0) continue;
    const std::string name = prefix + std::string(word);
    totals.emplace_back(name, child.total);
    add_totals(child, name + ".", depth - 1, totals);
  }
}

}  // namespace

void Total::add(const Tensor& tensor) {
  ++tensors;
  bytes += tensor.counted_bytes;
  // A tensor on the meta device has elements but no bytes.
  const bool is_shared = !tensor.storage.empty() && tensor.bytes > 0;
  elements += element_count(tensor.shape) *
              (is_shared ? static_cast<double>(tensor.counted_bytes) / tensor.bytes : 1);
}

bool Tree::ByNumber::operator()(std::string_view a, std::string_view b) const {
  const auto key = [](std::string_view word) {
    return std::pair(is_digits(word) ? word.size() : SIZE_MAX, word);
  };
  return key(a) < key(b);
}

Tree::Tree(const Contents& contents) {
  for (const Tensor& tensor : contents.tensors)
    place(root_, tensor.name, &tensor).tensors.push_back(&tensor);
  for (const Item& item : contents.items) place(root_, item.name, nullptr).items.push_back(&item);
}

std::string Tree::render(size_t depth, bool fold) const {
  return Printer(depth, fold).print(root_);
}

std::vector<std::pair<std::string, Total>> Tree::totals(size_t depth) const {
  std::vector<std::pair<std::string, Total>> totals;
  add_totals(root_, "", depth, totals);
  return totals;
}

}  // namespace dlinspect::checkpoint
