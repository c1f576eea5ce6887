// The standard mutexes and locks, with the annotations that libstdc++ lacks. Mark each field that a
// mutex guards with ABSL_GUARDED_BY, and `./dev lint` has clang check every use of it.
//
// Clang checks a lambda apart from the function around it. So a lambda that runs under the lock,
// such as a condition variable's predicate, needs its own ABSL_EXCLUSIVE_LOCKS_REQUIRED.
#pragma once

#include <absl/base/thread_annotations.h>

#include <mutex>
#include <shared_mutex>

namespace sparsekv {

class ABSL_LOCKABLE Mutex : public std::mutex {
 public:
  // For code that clang cannot follow back to the lock, such as a callback. It checks nothing.
  void AssumeHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}
};

// Holds a Mutex until the end of the scope. A std::condition_variable can wait with it.
class ABSL_SCOPED_LOCKABLE MutexLock : public std::unique_lock<std::mutex> {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : unique_lock(mutex) {}
  // Clang ignores the annotation on a defaulted destructor.
  ~MutexLock() ABSL_UNLOCK_FUNCTION() {}

  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { unique_lock::lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { unique_lock::unlock(); }
};

class ABSL_LOCKABLE SharedMutex : public std::shared_mutex {};

// Holds a SharedMutex, or another annotated mutex, to the exclusion of everyone else.
template <typename AnyMutex>
class ABSL_SCOPED_LOCKABLE WriterLock : public std::unique_lock<AnyMutex> {
 public:
  explicit WriterLock(AnyMutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex)
      : std::unique_lock<AnyMutex>(mutex) {}
  // Takes over a lock that the caller already holds, as after a successful try_lock.
  WriterLock(AnyMutex& mutex, std::adopt_lock_t adopt) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex)
      : std::unique_lock<AnyMutex>(mutex, adopt) {}
  ~WriterLock() ABSL_UNLOCK_FUNCTION() {}
};

// Holds a SharedMutex along with other readers.
class ABSL_SCOPED_LOCKABLE ReaderLock : public std::shared_lock<std::shared_mutex> {
 public:
  explicit ReaderLock(SharedMutex& mutex) ABSL_SHARED_LOCK_FUNCTION(mutex) : shared_lock(mutex) {}
  ~ReaderLock() ABSL_UNLOCK_FUNCTION() {}
};

}  // namespace sparsekv
