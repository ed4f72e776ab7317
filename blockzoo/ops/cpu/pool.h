// Threads that share the parts of one short job.
//
// A product takes less time than waking a thread, so workers spin for a moment after each job, and then sleep.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>

class Pool {
 public:
  // Call job(0) to job(parts - 1), on the calling thread and up to parts - 1 others.
  static void run(int parts, const std::function<void(int)>& job) {
    Pool& pool = *shared();
    std::unique_lock turn(pool.in_use_, std::defer_lock);
    if (parts > 1 && turn.try_lock()) return pool.share(parts, job);
    for (int part = 0; part < parts; ++part) job(part);  // a concurrent caller works alone
  }

 private:
  static constexpr std::chrono::microseconds kSpin{2000};

  // It is never freed, since its workers live until the process ends. A forked child has none, and starts anew.
  static Pool*& shared() {
    static Pool* pool = (pthread_atfork(nullptr, nullptr, [] { shared() = new Pool; }), new Pool);
    return pool;
  }

  void share(int parts, const std::function<void(int)>& job) {
    try {
      for (; workers_ < parts - 1; ++workers_) std::thread([this] { work(); }).detach();
    } catch (const std::system_error&) {  // the process may have no more threads; those that it has take all parts
    }
    job_ = &job;
    unfinished_ = parts;
    unclaimed_ = parts;
    if (sleepers_ > 0) {
      std::lock_guard lock(sleeping_);
      wake_.notify_all();
    }
    while (take_part()) continue;
    while (unfinished_ > 0) std::this_thread::yield();
  }

  // Whoever is awake claims a part, so no job waits for a thread to wake.
  bool take_part() {
    int left = unclaimed_;
    while (left > 0 && !unclaimed_.compare_exchange_weak(left, left - 1)) continue;
    if (left == 0) return false;
    (*job_)(left - 1);
    --unfinished_;
    return true;
  }

  void work() {
    while (true) {
      const auto until = std::chrono::steady_clock::now() + kSpin;
      while (unclaimed_ == 0 && std::chrono::steady_clock::now() < until) std::this_thread::yield();
      if (unclaimed_ == 0 && std::chrono::steady_clock::now() >= until) {
        std::unique_lock lock(sleeping_);
        ++sleepers_;
        if (unclaimed_ == 0) wake_.wait(lock);
        --sleepers_;
      }
      take_part();
    }
  }

  std::mutex in_use_, sleeping_;
  std::condition_variable wake_;
  const std::function<void(int)>* job_ = nullptr;
  std::atomic<int> unclaimed_{0}, unfinished_{0}, sleepers_{0};
  int workers_ = 0;
};
