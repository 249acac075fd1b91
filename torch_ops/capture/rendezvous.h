// Ranks agree on their slots through the group's key-value store. Unlike a collective, that cannot
// pair up with one of the user's by mistake, needs no device, and can tell who is missing.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "csrc/capture/agreement.h"

namespace dlinspect::capture {

struct Rendezvous {
  std::string group_name;
  // Called on the group's first rank only, once the offers fit together.
  std::function<record::Part()> begin_part;
  // Called if other ranks keep this one waiting, and now and then after; it may throw.
  std::function<void(const std::string& notice)> on_delay;
};

// Returns the same on every rank, or throws on every rank.
Decision agree(const Rendezvous& rendezvous, const Offer& offer);

// For a rank that cannot attach: makes `agree` throw on the others.
void withdraw(const std::string& group_name, const std::string& error);

}  // namespace dlinspect::capture
