// What libray_api exports but declares in no header that it ships. Only names and signatures are
// stated, and the tested Ray versions are those where they were checked.
#pragma once

#include <ray/api.h>

#include <utility>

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

// Only its first two virtual functions.
class Buffer {
 public:
  virtual uint8_t *Data() const = 0;
  virtual size_t Size() const = 0;
};

namespace rpc {
enum ErrorType : int;
class ObjectReference;
}  // namespace rpc

class RayObject {
 public:
  bool IsException(rpc::ErrorType *type) const;
  std::shared_ptr<Buffer> GetData() const;
};

// Ray's `Status`, which is one owning pointer that we only pass on. The destructor has it returned in
// the same way. Under Ray's own name, these members would replace Ray's.
class OpaqueStatus {
 public:
  OpaqueStatus(OpaqueStatus &&other) : state_(std::exchange(other.state_, nullptr)) {}
  ~OpaqueStatus() {}

 private:
  void *state_;
};

struct TaskSpecification;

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
  using Objects = std::vector<std::shared_ptr<RayObject>>;

  void RunTaskExecutionLoop();
  OpaqueStatus GetAndPinArgsForExecutor(const TaskSpecification &task, Objects *arguments,
                                        std::vector<rpc::ObjectReference> *references, std::vector<ObjectID> *borrowed);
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
