// Precision advice as text, as JSON and as a config.
#pragma once

#include <string>

#include "csrc/advice/advice.h"
#include "csrc/text/json.h"

namespace dlinspect::advice {

// Keeps the recipe's risky GEMMs in high precision, and watches what the default config does.
std::string as_config(const Advice& advice, const RecipeAdvice& recipe);

// Sentences that state the limits, and the choice.
std::string describe_limits();
std::string describe_choice(const Advice& advice);

std::string as_text(const Advice& advice);
Json as_json(const Advice& advice);

}  // namespace dlinspect::advice
