// A C interface to Ray's C++ runtime.
//
// No function throws. Each pushes its results to `out`, or on failure one error text. Inputs are
// only borrowed. All but `rb_register` and `rb_init` need a successful `rb_init` and no
// `rb_shutdown`, and ids must be ones that this bridge gave out: Ray ends the process otherwise.
//
// A failed object is never given as a value. A handler's argument, or the error text of `rb_get`, is
// then a record: the five bytes "\xc1rs1!", one with Ray's `ErrorType`, and the object's data if any.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rb_bytes {
  const char *data;
  size_t length;
} rb_bytes;

typedef struct rb_sink {
  void *context;
  void (*push)(void *context, rb_bytes item);
} rb_sink;

typedef enum rb_status { RB_OK, RB_TIMEOUT, RB_FAILED } rb_status;

// An object's id, or a value that must not be empty. Only Python reads `metadata`.
typedef struct rb_argument {
  bool is_object;
  rb_bytes bytes;
  rb_bytes metadata;
} rb_argument;

typedef struct rb_resource {
  rb_bytes name;
  double amount;
} rb_resource;

// A call, which is to Python if it has a module.
typedef struct rb_call {
  rb_bytes module;
  rb_bytes class_name;
  rb_bytes function;
  const rb_argument *arguments;
  size_t argument_count;
} rb_call;

// Where and how a new actor or a function runs. Empty text means none.
typedef struct rb_options {
  const rb_resource *resources;
  size_t resource_count;
  rb_bytes placement_group;
  int bundle;
  rb_bytes runtime_env_info;
  // More fields of the `TaskSpec` message, encoded.
  rb_bytes task_fields;
  rb_bytes actor_name;
  int max_restarts;
  int max_concurrency;
} rb_options;

// Pushes one result and returns true, or pushes an error text and returns false.
typedef bool (*rb_handler)(const void *context, const rb_bytes *arguments, size_t count, rb_sink out);

// Makes a function or constructor, or a method, callable by name. Call it before `rb_init`.
rb_status rb_register(rb_bytes name, bool is_method, rb_handler handler, const void *context, rb_sink out);
// A driver's flags must have `--ray_address`, or Ray starts a cluster and later runs `ray stop`.
rb_status rb_init(const rb_bytes *flags, size_t count, bool is_worker, rb_sink out);
// Runs calls until Ray retires this worker.
rb_status rb_serve(rb_sink out);
// Frees the worker, once `rb_serve` has succeeded. No other call may run or follow.
rb_status rb_retire(rb_sink out);
rb_status rb_shutdown(rb_sink out);

// These push an object id that holds one reference, or for `rb_create_actor` an actor id.
rb_status rb_put(rb_bytes value, rb_sink out);
rb_status rb_call_function(const rb_call *call, const rb_options *options, rb_sink out);
rb_status rb_call_actor(rb_bytes actor, const rb_call *call, rb_sink out);
rb_status rb_create_actor(const rb_call *call, const rb_options *options, rb_sink out);

rb_status rb_get(rb_bytes object, int timeout_ms, rb_sink out);
// Pushes the ids that are ready. They must be distinct, and `needed` between 1 and `count`.
rb_status rb_wait(const rb_bytes *objects, size_t count, int needed, int timeout_ms, rb_sink out);
// Pushes the id to `ready` once the object is ready, from any thread and perhaps before this returns.
// That can't be called off, so `ready` must stay valid for good. It must not block or call Ray.
rb_status rb_watch(rb_bytes object, rb_sink ready, rb_sink out);
rb_status rb_release(rb_bytes object, rb_sink out);

// Pushes the actor's id, if there is one of that name.
rb_status rb_find_actor(rb_bytes name, rb_sink out);
rb_status rb_kill_actor(rb_bytes actor, bool may_restart, rb_sink out);
rb_status rb_export_actor(rb_bytes actor, rb_sink out);
rb_status rb_import_actor(rb_bytes exported, rb_sink out);

// `fields` are the id and the bundles of a `PlacementGroupSpec` message, encoded. No other group may
// ever have had that id. `strategy` is a number of Ray's `PlacementStrategy`.
rb_status rb_create_placement_group(rb_bytes fields, int strategy, rb_sink out);
rb_status rb_wait_placement_group(rb_bytes group, int timeout_s, rb_sink out);
rb_status rb_remove_placement_group(rb_bytes group, rb_sink out);

// Pushes this worker's actor id, which is all ones outside an actor.
rb_status rb_own_actor(rb_sink out);
// Pushes a name, a decimal id and decimal ten-thousandths for each unit of a resource that this
// worker holds.
rb_status rb_own_resources(rb_sink out);
// These push a `GcsNodeInfo` or an `AvailableResources` message for each node.
rb_status rb_nodes(rb_sink out);
rb_status rb_free_resources(rb_sink out);
// These push an `ActorTableData` or a `PlacementGroupTableData` message, if the cluster has one.
rb_status rb_actor_info(rb_bytes actor, rb_sink out);
rb_status rb_placement_group_info(rb_bytes group, rb_sink out);

#ifdef __cplusplus
}
#endif
