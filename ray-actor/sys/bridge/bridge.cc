#include "bridge.h"

#include <signal.h>

#include <cmath>

#include "failures.h"
#include "overrides.h"
#include "unpublished.h"

using namespace ray::internal;

namespace {

std::string text(rb_bytes bytes) { return {bytes.data, bytes.length}; }

std::string_view view(rb_bytes bytes) { return {bytes.data, bytes.length}; }

void push(rb_sink out, std::string_view item) { out.push(out.context, {item.data(), item.size()}); }

msgpack::sbuffer buffer(rb_bytes bytes) {
  msgpack::sbuffer buffer(bytes.length);
  buffer.write(bytes.data, bytes.length);
  return buffer;
}

AbstractRayRuntime &runtime() { return static_cast<AbstractRayRuntime &>(*GetRayRuntime()); }

template <typename Work>
rb_status guarded(rb_sink out, Work work) {
  // `what()` would stop at the first NUL of Ray's binary messages.
  auto fail = [&](rb_status status, std::string_view message) { return push(out, message), status; };
  try {
    work();
    return RB_OK;
  } catch (const RayTimeoutException &error) {
    return fail(RB_TIMEOUT, error.msg_);
  } catch (const FailedObject &object) {
    return fail(RB_FAILED, object.record);
  } catch (const RayException &error) {
    return fail(RB_FAILED, error.msg_);
  } catch (const std::exception &error) {
    return fail(RB_FAILED, error.what());
  } catch (...) {
    return fail(RB_FAILED, "an unknown C++ exception");
  }
}

RemoteFunctionHolder function(const rb_call &call) {
  auto language = call.module.length ? LangType::PYTHON : LangType::CPP;
  return {text(call.module), text(call.function), text(call.class_name), language};
}

std::vector<TaskArg> arguments(const rb_call &call) {
  std::vector<TaskArg> arguments(call.argument_count);
  for (size_t i = 0; i < call.argument_count; i++) {
    const rb_argument &argument = call.arguments[i];
    if (argument.is_object) {
      arguments[i].id = text(argument.bytes);
    } else {
      arguments[i].buf = buffer(argument.bytes);
      arguments[i].meta_str = view(argument.metadata);
    }
  }
  return arguments;
}

template <typename Options>
Options placed(const rb_options &from) {
  Options options{};
  for (size_t i = 0; i < from.resource_count; i++) {
    options.resources[text(from.resources[i].name)] = from.resources[i].amount;
  }
  options.group = ray::PlacementGroup(text(from.placement_group), {});
  options.bundle_index = from.bundle;
  options.serialized_runtime_env_info = text(from.runtime_env_info);
  return options;
}

msgpack::sbuffer invoke(rb_handler handler, const void *context, const ArgsBufferList &buffers) {
  std::vector<rb_bytes> arguments;
  for (const auto &argument : buffers) arguments.push_back({argument.data(), argument.size()});
  for (const auto &[position, record] : failed_arguments()) {
    arguments.insert(arguments.begin() + std::min(position, arguments.size()), {record.data(), record.size()});
  }
  msgpack::sbuffer reply;
  auto append = [](void *reply, rb_bytes item) {
    static_cast<msgpack::sbuffer *>(reply)->write(item.data, item.length);
  };
  if (!handler(context, arguments.data(), arguments.size(), {&reply, append})) {
    throw RayException({reply.data(), reply.size()});
  }
  return reply;
}

// Ray takes over signals to print stack dumps. That only helps in a worker that crashes.
class KeptSignals {
 public:
  explicit KeptSignals(bool is_worker) {
    for (int signal : {SIGTERM, SIGSEGV, SIGILL, SIGFPE, SIGABRT, SIGBUS, SIGTRAP}) {
      if (!is_worker || signal == SIGTERM) sigaction(signal, nullptr, &actions_[signal]);
    }
  }
  ~KeptSignals() {
    for (const auto &[signal, action] : actions_) sigaction(signal, &action, nullptr);
  }

 private:
  std::map<int, struct sigaction> actions_;
};

}  // namespace

rb_status rb_register(rb_bytes name, bool is_method, rb_handler handler, const void *context, rb_sink out) {
  return guarded(out, [&] {
    auto [functions, methods] = GetRemoteFunctions();
    if (is_method) {
      const_cast<RemoteMemberFunctionMap_t &>(methods)[text(name)] =
          [=](msgpack::sbuffer *, const ArgsBufferList &list) { return invoke(handler, context, list); };
    } else {
      const_cast<RemoteFunctionMap_t &>(functions)[text(name)] =
          [=](const ArgsBufferList &list) { return invoke(handler, context, list); };
    }
  });
}

rb_status rb_init(const rb_bytes *flags, size_t count, bool is_worker, rb_sink out) {
  return guarded(out, [&] {
    check_overrides();
    std::vector<std::string> words{"ray-ascend"};
    std::transform(flags, flags + count, std::back_inserter(words), text);
    std::vector<char *> argv;
    for (auto &word : words) argv.push_back(word.data());
    argv.push_back(nullptr);

    // Until Ray has read its log settings, it chats on the terminal.
    constexpr int errors_only = 2;
    ray::RayLog::severity_threshold_ = errors_only;

    KeptSignals kept(is_worker);
    ray::RayConfig config;
    config.is_worker_ = is_worker;
    ray::Init(config, words.size(), argv.data());
  });
}

rb_status rb_serve(rb_sink out) {
  return guarded(out, [] { ray::core::CoreWorkerProcess::GetCoreWorker().RunTaskExecutionLoop(); });
}

// The loop has been stopped, so this only does what follows it.
rb_status rb_retire(rb_sink out) { return guarded(out, ray::RunTaskExecutionLoop); }

rb_status rb_shutdown(rb_sink out) {
  KeptSignals kept(false);
  return guarded(out, ray::Shutdown);
}

rb_status rb_put(rb_bytes value, rb_sink out) {
  return guarded(out, [&] { push(out, runtime().Put(std::make_shared<msgpack::sbuffer>(buffer(value)))); });
}

rb_status rb_call_function(const rb_call *call, const rb_options *options, rb_sink out) {
  return guarded(out, [&] {
    auto list = arguments(*call);
    ExtraFields extra(view(options->task_fields));
    push(out, runtime().Call(function(*call), list, placed<CallOptions>(*options)));
  });
}

rb_status rb_call_actor(rb_bytes actor, const rb_call *call, rb_sink out) {
  return guarded(out, [&] {
    auto list = arguments(*call);
    CallOptions options{};
    options.bundle_index = -1;
    push(out, runtime().CallActor(function(*call), text(actor), list, options));
  });
}

rb_status rb_create_actor(const rb_call *call, const rb_options *options, rb_sink out) {
  return guarded(out, [&] {
    auto list = arguments(*call);
    auto creation = placed<ActorCreationOptions>(*options);
    creation.name = text(options->actor_name);
    creation.max_restarts = options->max_restarts;
    creation.max_concurrency = options->max_concurrency;
    ExtraFields extra(view(options->task_fields));
    push(out, runtime().CreateActor(function(*call), list, creation));
  });
}

rb_status rb_get(rb_bytes object, int timeout_ms, rb_sink out) {
  return guarded(out, [&] {
    auto value = runtime().Get(text(object), timeout_ms);
    push(out, {value->data(), value->size()});
  });
}

rb_status rb_wait(const rb_bytes *objects, size_t count, int needed, int timeout_ms, rb_sink out) {
  return guarded(out, [&] {
    std::vector<std::string> ids;
    std::transform(objects, objects + count, std::back_inserter(ids), text);
    auto ready = runtime().Wait(ids, needed, timeout_ms);
    for (size_t i = 0; i < count; i++) {
      if (ready.at(i)) push(out, ids[i]);
    }
  });
}

rb_status rb_watch(rb_bytes object, rb_sink ready, rb_sink out) {
  return guarded(out, [&] {
    ray::ObjectID id{};
    text(object).copy(id.bytes, sizeof id.bytes);
    auto tell = [ready, bytes = text(object)](auto &&...) { push(ready, bytes); };
    ray::core::CoreWorkerProcess::GetCoreWorker().GetAsync(id, tell, nullptr);
  });
}

rb_status rb_release(rb_bytes object, rb_sink out) {
  return guarded(out, [&] { runtime().RemoveLocalReference(text(object)); });
}

rb_status rb_find_actor(rb_bytes name, rb_sink out) {
  return guarded(out, [&] {
    auto id = runtime().GetActorId(text(name), "");
    if (!id.empty()) push(out, id);
  });
}

rb_status rb_kill_actor(rb_bytes actor, bool may_restart, rb_sink out) {
  return guarded(out, [&] { runtime().KillActor(text(actor), !may_restart); });
}

rb_status rb_export_actor(rb_bytes actor, rb_sink out) {
  return guarded(out, [&] { push(out, runtime().SerializeActorHandle(text(actor))); });
}

rb_status rb_import_actor(rb_bytes exported, rb_sink out) {
  return guarded(out, [&] { push(out, runtime().DeserializeAndRegisterActorHandle(text(exported))); });
}

rb_status rb_create_placement_group(rb_bytes fields, int strategy, rb_sink out) {
  return guarded(out, [&] {
    ExtraFields extra(view(fields));
    runtime().CreatePlacementGroup({"", {}, static_cast<ray::PlacementStrategy>(strategy)});
  });
}

rb_status rb_wait_placement_group(rb_bytes group, int timeout_s, rb_sink out) {
  return guarded(out, [&] {
    if (!runtime().WaitPlacementGroupReady(text(group), timeout_s)) throw RayTimeoutException("not ready");
  });
}

rb_status rb_remove_placement_group(rb_bytes group, rb_sink out) {
  return guarded(out, [&] { runtime().RemovePlacementGroup(text(group)); });
}

rb_status rb_own_actor(rb_sink out) {
  return guarded(out, [&] {
    const ray::ActorID &actor = runtime().GetCurrentActorID();
    push(out, {actor.bytes, sizeof actor.bytes});
  });
}

rb_status rb_own_resources(rb_sink out) {
  return guarded(out, [&] {
    for (const auto &[name, units] : ray::core::CoreWorkerProcess::GetCoreWorker().GetResourceIDs()) {
      for (const auto &unit : units) {
        push(out, name);
        push(out, std::to_string(unit.first));
        push(out, std::to_string(std::llround(unit.second * 10000)));
      }
    }
  });
}

rb_status rb_nodes(rb_sink out) {
  return guarded(out, [&] {
    for (const auto &node : runtime().GetGlobalStateAccessor()->GetAllNodeInfo()) push(out, node);
  });
}

rb_status rb_free_resources(rb_sink out) {
  return guarded(out, [&] {
    for (const auto &node : runtime().GetGlobalStateAccessor()->GetAllAvailableResources()) push(out, node);
  });
}

rb_status rb_actor_info(rb_bytes actor, rb_sink out) {
  return guarded(out, [&] {
    ray::ActorID id{};
    text(actor).copy(id.bytes, sizeof id.bytes);
    if (auto info = runtime().GetGlobalStateAccessor()->GetActorInfo(id)) push(out, *info);
  });
}

rb_status rb_placement_group_info(rb_bytes group, rb_sink out) {
  return guarded(out, [&] {
    ray::PlacementGroupID id{};
    text(group).copy(id.bytes, sizeof id.bytes);
    if (auto info = runtime().GetGlobalStateAccessor()->GetPlacementGroupInfo(id)) push(out, *info);
  });
}
