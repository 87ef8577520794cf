// Three of Ray's own functions, replaced to do what its C++ API has no option for.
#pragma once

#include <string_view>

// Throws unless Ray's library really calls the replacements. Without them, a driver or an actor
// could reach a node that has no C++ worker, and that node's raylet would abort.
void check_overrides();

// While this lives, the next task or placement group that Ray specifies on this thread also gets
// these protobuf fields.
class ExtraFields {
 public:
  explicit ExtraFields(std::string_view encoded);
  ~ExtraFields();
};
