// Failed objects. Ray marks one in its metadata, which its C++ API drops: an argument arrives as a
// value or ends the worker, and so does a result, for all but a few sorts of error.
#pragma once

#include <map>
#include <string>

// What a get of a failed object throws. `record` has the form that bridge.h gives.
struct FailedObject {
  std::string record;
};

// The records of the failed arguments of the call that this thread runs, by position. Ray's own
// list lacks those arguments.
const std::map<size_t, std::string> &failed_arguments();
