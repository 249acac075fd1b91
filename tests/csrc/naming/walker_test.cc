#include "csrc/naming/walker.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <deque>

namespace dlinspect::naming {
namespace {

using ::testing::ElementsAre;

struct Toy {
  std::string type;
  NamedModules<const Toy*> children{};
  std::optional<std::string> debug_name{};
  std::optional<int64_t> layer_number{};
};

struct ToyTree {
  using Module = const Toy*;
  static NamedModules<Module> children(const Module& toy) { return toy->children; }
  static ModuleFacts facts(const Module& toy) {
    return {toy, {toy->type}, {}, toy->type == "ModuleList", toy->debug_name, toy->layer_number};
  }
};

std::vector<Layer> walk(const Toy& root) {
  return Walker<ToyTree>::walk({{"model", &root}}).layers;
}

TEST(Walker, WrappersVanishFromNamesAndStayInAliases) {
  const Toy leaf{"Linear"};
  const Toy own_wrapper{"Residual", {{"module", &leaf}}};
  const Toy compiled{"OptimizedModule", {{"_orig_mod", &own_wrapper}}};
  const std::vector<Layer> layers = walk({"DistributedDataParallel", {{"module", &compiled}}});
  EXPECT_THAT(names_of(layers), ElementsAre("model", "model.module"));
  EXPECT_TRUE(layers[0].root);
  EXPECT_THAT(layers[1].aliases, ElementsAre("model.module._orig_mod.module"));
}

TEST(Walker, AListHasNoNameAndLayerNumbersReplaceItsIndices) {
  const Toy plain{"Block"};
  const Toy numbered{"Block", {}, {}, 13};
  const Toy list{"ModuleList", {{"0", &plain}, {"1", &numbered}}};
  EXPECT_THAT(names_of(walk({"Net", {{"layers", &list}}})),
              ElementsAre("model", "model.layers.0", "model.layers.13"));
}

TEST(Walker, ADebugNameReplacesTheWholePath) {
  const Toy leaf{"Linear"};
  const Toy block{"Block", {{"fc", &leaf}}, "decoder"};
  EXPECT_THAT(names_of(walk({"Net", {{"a", &block}}})),
              ElementsAre("model", "decoder", "decoder.fc"));
}

TEST(Walker, ASharedModuleIsOneLayerAndACycleEnds) {
  const Toy leaf{"Linear"};
  Toy block{"Block", {{"fc", &leaf}}};
  const Toy root{"Net", {{"a", &block}, {"b", &block}}};
  block.children.emplace_back("parent", &root);
  const std::vector<Layer> layers = walk(root);
  EXPECT_THAT(names_of(layers), ElementsAre("model", "model.a", "model.a.fc"));
  EXPECT_THAT(layers[2].aliases, ElementsAre("model.b.fc"));
}

TEST(Walker, SharingAtEveryLevelTakesBoundedTime) {
  std::deque<Toy> levels = {{"Linear"}};
  for (int i = 0; i < 40; ++i) {
    levels.push_back({"Pair", {{"a", &levels.back()}, {"b", &levels.back()}}});
  }
  EXPECT_EQ(walk(levels.back()).size(), 41);
}

TEST(Walker, DifferentLayersNeverShareAName) {
  const Toy first{"Net"};
  const Toy second{"Net"};
  const auto layers = Walker<ToyTree>::walk({{"model", &first}, {"model", &second}}).layers;
  EXPECT_THAT(names_of(layers), ElementsAre("model", "model#2"));
}

TEST(Walker, TypeNamesAreTheSameInEveryTree) {
  for (const char* name : {"Linear", "FSDPLinear", "torch::nn::LinearImpl",
                           "__torch__.torch.nn.modules.linear.___torch_mangle_3.Linear"}) {
    EXPECT_EQ(plain_type_name(name), "Linear");
  }
}

}  // namespace
}  // namespace dlinspect::naming
