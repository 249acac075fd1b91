#include "csrc/model/hugging_face.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <initializer_list>

#include "csrc/config/fields.h"

namespace dlinspect::model {
namespace {

using config::Node;
using Names = std::initializer_list<std::string_view>;

// What a config.json does not say, or leaves to its class's defaults.
struct Family {
  std::string_view type;
  bool gated;
  bool tied_by_default = false;
  int64_t full_attention_every = 0;  // layers; the others have a sliding window
};

constexpr std::array<Family, 33> kFamilies = {{
    {"bloom", false, true},
    {"cohere", true, true},
    {"deepseek_v2", true},
    {"deepseek_v3", true},
    {"falcon", false, true},
    {"gemma", true, true},
    {"gemma2", true, true, 2},
    {"gemma3_text", true, true, 6},
    {"glm4", true},
    {"glm4_moe", true},
    {"gpt2", false, true},
    {"gpt_bigcode", false, true},
    {"gpt_neox", false},
    {"gpt_oss", true, false, 2},
    {"gptj", false},
    {"granite", true},
    {"kimi_k2", true},
    {"llama", true},
    {"mistral", true},
    {"mixtral", true},
    {"mpt", false, true},
    {"nemotron", false},
    {"olmo", true},
    {"olmo2", true},
    {"olmoe", true},
    {"opt", false, true},
    {"phi", false},
    {"phi3", true},
    {"qwen2", true},
    {"qwen2_moe", true},
    {"qwen3", true},
    {"qwen3_moe", true},
    {"starcoder2", false, true},
}};

// Each family has its own word for a size.
class Settings {
 public:
  explicit Settings(const Node& map) : map_(map) {}

  [[nodiscard]] const Node* find(Names names) const {
    for (const std::string_view name : names) {
      if (const Node* field = optional_field(map_, name)) return field;
    }
    return nullptr;
  }
  [[nodiscard]] int64_t size(Names names) const {
    const Node* field = find(names);
    return as_size(field != nullptr ? *field : required_field(map_, *names.begin()));
  }
  [[nodiscard]] int64_t count_or(Names names, int64_t absent) const {
    const Node* field = find(names);
    return field == nullptr ? absent : field->as_integer(0, config::kLargestSize);
  }
  [[nodiscard]] int64_t size_or(Names names, int64_t absent) const {
    return find(names) == nullptr ? absent : size(names);
  }
  [[nodiscard]] bool flag(std::string_view name, bool absent) const {
    return flag_or(map_, name, absent);
  }

 private:
  const Node& map_;
};

// State-space layers, or experts under names that are not read here.
bool has_foreign_parts(const Node& config) {
  const bool has_known_experts = Settings(config).find({"num_experts_per_tok"}) != nullptr;
  return std::ranges::any_of(config.children, [&](const Node& setting) {
    const auto mentions = [&setting](const char* word) {
      return setting.key.find(word) != std::string::npos;
    };
    return mentions("mamba") || mentions("ssm") || (mentions("expert") && !has_known_experts);
  });
}

Family find_family(const Node& config, Words& warnings) {
  const Node& type = required_field(config, "model_type");
  const auto* known = std::ranges::find(kFamilies, type.as_text(), &Family::type);
  if (known != kFamilies.end()) return *known;
  const Node* activation = optional_field(config, "hidden_act");
  if (activation == nullptr || activation->text != "silu" || has_foreign_parts(config) ||
      flag_or(config, "is_encoder_decoder", false)) {
    type.fail(
        fmt::format("{} is not a known decoder; give its shape in a YAML `model` section, "
                    "or give its FLOPs",
                    quote(type.text)));
  }
  warnings.push_back(
      fmt::format("the model type {} is unknown and was counted like Llama; check "
                  "the number of parameters",
                  quote(type.text)));
  return {"", true};
}

int64_t read_kv_heads(const Settings& settings, int64_t heads) {
  const bool shares_one =
      settings.flag("multi_query", false) && !settings.flag("new_decoder_architecture", false);
  return shares_one ? 1 : settings.size_or({"num_key_value_heads", "num_kv_heads"}, heads);
}

Experts read_experts(const Settings& settings, const Transformer& model) {
  const int64_t count =
      settings.count_or({"num_local_experts", "num_experts", "n_routed_experts"}, 0);
  if (count <= 1) return {};
  const int64_t width = settings.size_or({"moe_intermediate_size"}, model.mlp_width);
  const Node* dense_list = settings.find({"mlp_only_layers"});
  const int64_t dense_layers = settings.count_or({"first_k_dense_replace"}, 0) +
                               (dense_list == nullptr ? 0 : std::ssize(dense_list->children));
  const int64_t every = settings.size_or({"decoder_sparse_step", "interleave_moe_layer_step"}, 1);
  return {.layers = std::max<int64_t>(0, model.layers - dense_layers) / every,
          .count = count,
          .per_token = settings.size({"num_experts_per_tok", "experts_per_token"}),
          .width = width,
          .shared_width = settings.count_or({"shared_expert_intermediate_size"},
                                            width * settings.count_or({"n_shared_experts"}, 0))};
}

SlidingWindow read_window(const Settings& settings, const Family& family, int64_t layers) {
  int64_t sliding = layers;
  if (const Node* types = settings.find({"layer_types"})) {
    sliding = 0;
    for (const Node& type : types->as_items()) {
      sliding += type.text == "sliding_attention" ? 1 : 0;
      if (type.text == "sliding_attention" || type.text == "full_attention") continue;
      type.fail(fmt::format("cannot count layers of type {}; give the FLOPs", quote(type.text)));
    }
  } else if (!settings.flag("use_sliding_window", true)) {
    sliding = 0;
  } else if (const int64_t every =
                 settings.count_or({"sliding_window_pattern"}, family.full_attention_every)) {
    sliding -= layers / every;
  } else {
    sliding -= settings.count_or({"max_window_layers"}, 0);
  }
  const int64_t tokens = settings.count_or({"sliding_window"}, 0);
  if (tokens == 0 || sliding <= 0) return {};
  return {std::min(sliding, layers), tokens};
}

}  // namespace

Transformer read_hugging_face_config(const Node& root, Words& warnings) {
  root.require_map("a model's settings, as in a Hugging Face config.json");
  const Node* text_config = optional_field(root, "text_config");
  if (text_config != nullptr) warnings.emplace_back("only the config's text model is counted");
  const Node& config = text_config != nullptr ? *text_config : root;
  const Family family = find_family(config, warnings);
  const Settings settings(config);

  Transformer model{
      .layers = settings.size({"num_hidden_layers", "n_layer", "n_layers"}),
      .hidden = settings.size({"hidden_size", "n_embd", "n_embed", "d_model"}),
      .heads = settings.size({"num_attention_heads", "n_head", "n_heads"}),
      .vocabulary = settings.size({"vocab_size"}),
      .gated = family.gated,
      .rotary = settings.find({"rope_theta", "rope_parameters"}) != nullptr,
      .tied_embeddings = settings.flag("tie_word_embeddings", family.tied_by_default)};
  const Names width = {"intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"};
  model.mlp_width =
      family.gated
          ? settings.size(width)
          : settings.size_or(width, model.hidden * settings.size_or({"expansion_ratio"}, 4));
  model.kv_heads = read_kv_heads(settings, model.heads);
  model.head_dim = settings.size_or({"head_dim"}, std::max<int64_t>(1, model.hidden / model.heads));
  model.experts = read_experts(settings, model);
  model.window = read_window(settings, family, model.layers);
  if (const int64_t kv_rank = settings.count_or({"kv_lora_rank"}, 0)) {
    model.latent = {kv_rank, settings.count_or({"q_lora_rank"}, 0),
                    settings.size({"qk_rope_head_dim"}), settings.size({"v_head_dim"})};
    model.head_dim = settings.size({"qk_nope_head_dim"}) + model.latent.rotary_dim;
  }
  return model;
}

}  // namespace dlinspect::model
