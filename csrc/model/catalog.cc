#include "csrc/model/catalog.h"

#include <fmt/format.h>

#include <cmath>

#include "configs/models_yaml.h"
#include "csrc/config/fields.h"
#include "csrc/config/yaml.h"
#include "csrc/model/hugging_face.h"

namespace dlinspect::model {
namespace {

using config::name_key;
using config::Node;

const Node& catalog() {
  static const Node root = config::parse_yaml(kModelsYaml, "models.yaml");
  return root;
}

const Node* find_entry(const Node& entries, std::string_view name) {
  for (const Node& entry : entries.children) {
    if (name_key(entry.key) == name_key(name)) return &entry;
  }
  return nullptr;
}

std::string suggest_entry(const Node& entries, std::string_view name) {
  Words names;
  for (const Node& entry : entries.children) names.push_back(entry.key);
  return suggest(name, names);
}

// A share such as 0.33 of 12 layers is meant as 4.
int64_t layers_with(const Node* share, int64_t layers) {
  if (share == nullptr) return layers;
  const double count = as_between(*share, 0, 1) * layers;
  if (std::abs(count - std::round(count)) > 0.05) {
    share->fail(fmt::format("{} x {} layers = {:.4g}, which is not a whole number", share->text,
                            layers, count));
  }
  return std::llround(count);
}

Experts read_experts(const Node& moe, int64_t layers) {
  moe.require_map_of(Words{"n_experts", "expert_inter_sz", "experts_per_token", "capacity_factor",
                           "moe_frequency", "expert_tp_degree", "shared_inter_sz"});
  require_fields(moe, {"n_experts", "experts_per_token", "expert_inter_sz"});
  const int64_t count = as_size(required_field(moe, "n_experts"));
  const Node* capacity = optional_field(moe, "capacity_factor");
  return {.layers = layers_with(optional_field(moe, "moe_frequency"), layers),
          .count = count,
          .per_token = required_field(moe, "experts_per_token").as_integer(1, count),
          .width = as_size(required_field(moe, "expert_inter_sz")),
          .shared_width = size_or(moe, "shared_inter_sz", 0),
          .capacity_factor = capacity == nullptr ? 1 : as_between(*capacity, 0.01, 100)};
}

LatentAttention read_latent(const Node& latent, int64_t head_dim) {
  latent.require_map_of(Words{"kv_rank", "q_rank", "rotary_dim", "value_dim"});
  require_fields(latent, {"kv_rank", "rotary_dim", "value_dim"});
  return {.kv_rank = as_size(required_field(latent, "kv_rank")),
          .query_rank = size_or(latent, "q_rank", 0),
          .rotary_dim = required_field(latent, "rotary_dim").as_integer(0, head_dim),
          .value_dim = as_size(required_field(latent, "value_dim"))};
}

}  // namespace

Transformer read_model_section(const Node& section) {
  section.require_map_of(Words{"n_layers", "hidden_sz", "inter_sz", "n_q_heads", "n_kv_heads",
                               "head_dim", "vocab_sz", "glu", "rotary_embeds", "dropout",
                               "tie_embeddings", "moe", "sliding_window", "window_frequency",
                               "latent_attention"});
  require_fields(section, {"n_layers", "hidden_sz", "inter_sz", "n_q_heads", "n_kv_heads",
                           "head_dim", "vocab_sz", "glu"});
  const auto size = [&](const char* key) { return as_size(required_field(section, key)); };
  Transformer model{.layers = size("n_layers"),
                    .hidden = size("hidden_sz"),
                    .mlp_width = size("inter_sz"),
                    .heads = size("n_q_heads"),
                    .kv_heads = size("n_kv_heads"),
                    .head_dim = size("head_dim"),
                    .vocabulary = size("vocab_sz"),
                    .gated = required_field(section, "glu").as_bool(),
                    .rotary = flag_or(section, "rotary_embeds", true),
                    .dropout = flag_or(section, "dropout", false),
                    .tied_embeddings = flag_or(section, "tie_embeddings", false)};
  if (model.heads % model.kv_heads != 0) {
    required_field(section, "n_kv_heads")
        .fail(fmt::format("n_q_heads = {} is not a multiple of n_kv_heads = {}", model.heads,
                          model.kv_heads));
  }
  if (const Node* moe = optional_field(section, "moe")) {
    model.experts = read_experts(*moe, model.layers);
  }
  const Node* window_share = optional_field(section, "window_frequency");
  if (window_share != nullptr || optional_field(section, "sliding_window") != nullptr) {
    model.window = {layers_with(window_share, model.layers), size("sliding_window")};
  }
  if (const Node* latent = optional_field(section, "latent_attention")) {
    model.latent = read_latent(*latent, model.head_dim);
  }
  return model;
}

Transformer find_model(const std::string& name, Words& warnings,
                       const std::filesystem::path& base) {
  const Node& models = required_field(catalog(), "models");
  std::filesystem::path file = base / name;
  std::error_code ignored;
  if (std::filesystem::is_directory(file, ignored)) file /= "config.json";
  if (name.empty() || !std::filesystem::exists(file, ignored)) {
    if (const Node* entry = find_entry(models, name)) return read_model_section(*entry);
    throw InputError(fmt::format("{} is neither a known model nor the path of a config.json; {}",
                                 quote(name), suggest_entry(models, name)));
  }
  // JSON is YAML, and this reader knows the line of each key.
  const Node root = config::read_yaml(file);
  const Node* section = root.find("model");
  if (section != nullptr && section->is_map()) return read_model_section(*section);
  return read_hugging_face_config(root, warnings);
}

RecipeModel find_recipe_model(std::string_view name) {
  const Node& recipes = required_field(catalog(), "gpu_recipes");
  const Node* entry = find_entry(recipes, name);
  if (entry == nullptr) {
    throw InputError(fmt::format("no FLOP constant for {} (--model takes more models); {}",
                                 quote(name), suggest_entry(recipes, name)));
  }
  return {as_positive(required_field(*entry, "flops_per_sample")),
          as_size(required_field(*entry, "seqlen")),
          read_model_section(required_field(*entry, "model"))};
}

}  // namespace dlinspect::model
