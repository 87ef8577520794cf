// What stands between every call and the datasystem: exceptions, exit() and fork().
#ifndef YR_GUARD_H
#define YR_GUARD_H

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>
#include <thread>

#include "bridge.h"
#include "datasystem/utils/status.h"

namespace {

using datasystem::Status;

thread_local std::string last_error;
std::atomic<int> calls_in_flight{0};
std::atomic<bool> exiting{false};
const pid_t loading_process = getpid();

// A child has none of the datasystem's threads, and crashes when it joins them.
bool forked() { return getpid() != loading_process; }

// The datasystem's static destructors crash in a forked child, and under a call in flight. So
// calls get a moment to finish, and failing that the process ends without those destructors.
void before_static_destructors(int exit_status, void *) {
    exiting = true;
    for (int ms = 0; ms < 500 && calls_in_flight > 0 && !forked(); ++ms) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    if (calls_in_flight > 0 || forked()) {
        std::fflush(nullptr);
        _exit(exit_status);
    }
}

// Handlers run last in, first out, so this puts ours ahead of the statics made so far.
void guard_exit() { on_exit(before_static_destructors, nullptr); }

template <typename Call>
Status catching(Call call) {
    if (exiting) return {datasystem::K_SHUTTING_DOWN, "this process is exiting"};
    if (forked()) {
        return {datasystem::K_NOT_SUPPORTED,
                "the datasystem does not survive fork(); start a new program instead"};
    }
    try {
        return call();
    } catch (const std::exception &error) {
        return {datasystem::K_RUNTIME_ERROR, error.what()};
    } catch (...) {
        return {datasystem::K_RUNTIME_ERROR, "an unknown C++ exception"};
    }
}

template <typename Call>
yr_status guarded(Call call) noexcept {
    ++calls_in_flight;
    const Status status = catching(call);
    // Each kind of call makes statics of its own on its first use.
    static std::atomic<bool> has_succeeded{false};
    if (status.IsOk() && !has_succeeded.exchange(true)) guard_exit();
    if (status.IsError()) last_error = status.GetMsg();
    const auto code = static_cast<yr_status>(status.GetCode());
    --calls_in_flight;
    return code;
}

template <typename Object>
void guarded_delete(Object *object) noexcept {
    guarded([object] {
        delete object;
        return Status::OK();
    });
}

}  // namespace

#endif
