// Replaces the device events of the datasystem's client, in the way that mend.cc explains.
//
// All sends of a key share one event, which is destroyed when one of them is seen to end. If a
// second is under way by then, a thread with no device tries to make a new event, and from there on
// each send of that key drops the rest of its batch.
//
// So what the datasystem holds as an event is a list here, which any thread can make. Each record
// adds a real event to it, and it is complete when all of them are.
#include <mutex>
#include <vector>

#include "device_manager.h"

namespace datasystem::acl {

namespace {

const auto create = original<void **>(METHOD("11CreateEventEPPv"));
const auto record = original<void *, void *>(METHOD("11RecordEventEPvS2_"));
const auto query = original<void *>(METHOD("16QueryEventStatusEPv"));
const auto wait = original<void *>(METHOD("16SynchronizeEventEPv"));
const auto wait_for = original<void *, int32_t>(METHOD("27SynchronizeEventWithTimeoutEPvi"));
const auto destroy = original<void *>(METHOD("12DestroyEventEPv"));

class EventList {
public:
    static EventList &at(void *list) { return *static_cast<EventList *>(list); }

    void add(void *event) {
        const std::lock_guard lock(mutex_);
        events_.push_back(event);
    }

    // Calls with every event, and gives the first error. A call may block, so no lock is held.
    template <typename Call>
    Status for_each(Call call) {
        Status first = Status::OK();
        for (void *event : copy()) {
            const Status status = call(event);
            if (first.IsOk()) first = status;
        }
        return first;
    }

private:
    std::vector<void *> copy() {
        const std::lock_guard lock(mutex_);
        return events_;
    }

    std::mutex mutex_;
    std::vector<void *> events_;
};

}  // namespace

Status AclDeviceManager::CreateEvent(void **list) {
    *list = new EventList;
    return Status::OK();
}

Status AclDeviceManager::RecordEvent(void *list, void *stream) {
    void *event = nullptr;
    Status status = create(this, &event);
    if (status.IsError()) return status;
    status = record(this, event, stream);
    if (status.IsOk()) {
        EventList::at(list).add(event);
    } else {
        destroy(this, event);
    }
    return status;
}

Status AclDeviceManager::QueryEventStatus(void *list) {
    return EventList::at(list).for_each([&](void *event) { return query(this, event); });
}

Status AclDeviceManager::SynchronizeEvent(void *list) {
    return EventList::at(list).for_each([&](void *event) { return wait(this, event); });
}

// Only a receive is waited for, and it has one record, so the timeouts do not add up.
Status AclDeviceManager::SynchronizeEventWithTimeout(void *list, int32_t timeout_ms) {
    return EventList::at(list).for_each(
        [&](void *event) { return wait_for(this, event, timeout_ms); });
}

Status AclDeviceManager::DestroyEvent(void *list) {
    EventList &events = EventList::at(list);
    const Status status = events.for_each([&](void *event) { return destroy(this, event); });
    delete &events;
    return status;
}

}  // namespace datasystem::acl
