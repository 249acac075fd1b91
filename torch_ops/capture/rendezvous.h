// Ranks agree on their slots through the group's key-value store. Unlike a collective, that cannot
// pair up with one of the user's by mistake, needs no device, and can tell who is missing.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "csrc/capture/agreement.h"
#include "csrc/text/words.h"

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

// The number of this rank's latest `agree`, which is the same on all ranks.
int64_t latest_meeting(const std::string& group_name);

// Ends what that `agree` began. The first rank makes a result of every rank's `note`, and all get
// it. If any rank is not there within seconds, all get an empty one: it may have failed, or be
// waiting for this rank in a collective.
std::string adjourn(const std::string& group_name, int64_t meeting, const std::string& note,
                    const std::function<std::string(const Words& notes)>& conclude);

// For a rank that cannot attach: makes `agree` throw on the others.
void withdraw(const std::string& group_name, const std::string& error);

}  // namespace dlinspect::capture
