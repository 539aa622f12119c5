// One GPU, with pools of the events and pinned memory that its launches use.
//
// No destructor calls the driver, which may have shut down by then.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "gpu/driver.h"

namespace hvd::gpu {

class Device;

// A point on a stream. Its device must be current in all calls.
class Event {
 public:
  // The driver's flags. They say how `wait` passes the time, and whether `seconds_since` works.
  enum Kind : unsigned { kTimed = 0, kSpinning = 2, kSleeping = 3 };

  Event(std::shared_ptr<Device> device, void* stream, Kind kind);
  Event(const Event&) = delete;
  ~Event();

  bool has_happened() const;
  void wait() const;
  // Makes the stream wait for it.
  void hold_up(void* stream) const;
  double seconds_since(const Event& earlier) const;

  const std::shared_ptr<Device> device;
  void* handle = nullptr;

 private:
  Kind kind_;
};

// Host memory that a stream can read while the host goes on. It must live until the stream has.
class Pinned {
 public:
  Pinned(std::shared_ptr<Device> device, size_t bytes);
  Pinned(const Pinned&) = delete;
  ~Pinned();

  char* data = nullptr;

 private:
  std::shared_ptr<Device> device_;
  size_t capacity_;
};

class Device {
 public:
  Device(const Driver& functions, void* context) : driver(functions), context_(context) {}

  CurrentContext use() const { return {driver, context_}; }
  // Whether work on this stream would go into a CUDA graph, or spoil one.
  bool is_capturing(void* stream) const;
  // Frees the pinned memory that is not in use, which waits for the whole device.
  void trim();

  const Driver driver;

 private:
  friend Event;
  friend Pinned;

  template <class Key, class Item>
  class Pool {
   public:
    Item take(Key key) {
      const std::lock_guard<std::mutex> lock(mutex_);
      std::vector<Item>& idle = idle_[key];
      const Item item = idle.empty() ? nullptr : idle.back();
      if (item) idle.pop_back();
      return item;
    }
    void give(Key key, Item item) {
      const std::lock_guard<std::mutex> lock(mutex_);
      idle_[key].push_back(item);
    }
    std::map<Key, std::vector<Item>> take_all() {
      const std::lock_guard<std::mutex> lock(mutex_);
      return std::move(idle_);
    }

   private:
    std::mutex mutex_;
    std::map<Key, std::vector<Item>> idle_;
  };

  void* context_;
  Pool<Event::Kind, void*> events_;
  Pool<size_t, char*> pinned_;  // by capacity
};

}  // namespace hvd::gpu
