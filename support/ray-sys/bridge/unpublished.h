// What libray_api exports but declares in no header that it ships. Only names and signatures are
// stated, and the tested Ray versions are those where they were checked.
#pragma once

#include <ray/api.h>

namespace ray {

void RunTaskExecutionLoop();

// Ray's ids start with a cached hash, which is 0 until it is needed.
class ActorID {
 public:
  size_t hash = 0;
  char bytes[16];
};

class ObjectID {
 public:
  size_t hash = 0;
  char bytes[28];
};

class RayObject;

class PlacementGroupID {
 public:
  size_t hash = 0;
  char bytes[18];
};

class RayLog {
 public:
  static int severity_threshold_;
};

namespace gcs {
class GlobalStateAccessor {
 public:
  std::vector<std::string> GetAllNodeInfo();
  std::vector<std::string> GetAllAvailableResources();
  std::unique_ptr<std::string> GetActorInfo(const ActorID &actor);
  std::unique_ptr<std::string> GetPlacementGroupInfo(const PlacementGroupID &group);
};
}  // namespace gcs

namespace core {
class CoreWorker {
 public:
  void RunTaskExecutionLoop();
  std::unordered_map<std::string, std::vector<std::pair<int64_t, double>>> GetResourceIDs() const;
  void GetAsync(const ObjectID &object, std::function<void(std::shared_ptr<RayObject>, ObjectID, void *)> ready,
                void *context);
};

class CoreWorkerProcess {
 public:
  static CoreWorker &GetCoreWorker();
};
}  // namespace core

namespace internal {
std::pair<const RemoteFunctionMap_t &, const RemoteMemberFunctionMap_t &> GetRemoteFunctions();

class AbstractRayRuntime : public RayRuntime {
 public:
  const std::unique_ptr<gcs::GlobalStateAccessor> &GetGlobalStateAccessor();
  const ActorID &GetCurrentActorID();
};
}  // namespace internal

}  // namespace ray
