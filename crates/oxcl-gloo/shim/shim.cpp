// A C interface to Gloo, which has only a C++ one. No exception leaves it. src/abi.rs declares the other side.
//
// It builds against Debian's Gloo of 2022, and against later ones that share their store (GLOO_SHARED_STORE).

#include <dlfcn.h>
#include <signal.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <mutex>
#include <optional>
#include <stdexcept>

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/config.h>
#include <gloo/gather.h>
#include <gloo/reduce.h>
#include <gloo/rendezvous/context.h>
#include <gloo/scatter.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>
#if GLOO_HAVE_TRANSPORT_IBVERBS
#include <gloo/transport/ibverbs/device.h>
#endif

namespace {

namespace transport = gloo::transport;
using Bytes = std::vector<char>;
using Milliseconds = std::chrono::milliseconds;

// Gloo's own timeout would close every connection, and name nobody. The caller keeps the deadline instead.
constexpr Milliseconds kForever = std::chrono::hours(24 * 365 * 10);

enum Status : int32_t { kDone, kGaveUp, kConnectionLost, kFailed };
enum Kind : uint32_t { kBarrier, kBroadcast, kAllReduce, kReduce, kAllGather, kGather, kScatter, kAllToAll };

struct Complaint {
  char text[512];
};

struct Meeting {
  int32_t rank, ranks;
  const char* address;  // Where to listen for TCP, or null for ibverbs.
  uint64_t timeout_ms;
  void* store;
  bool (*set)(void* store, const char* key, const char* value, size_t len);
  const char* (*get)(void* store, const char* key, size_t* len);
};

struct Vigil {
  // Asked whenever a wait is nudged. `fresh` says that it is the first time for this wait.
  bool (*goes_on)(void* state, bool fresh, const int32_t* awaited, size_t count);
  void* state;
  uint64_t bytes_sent;
};

struct Call {
  Kind kind;
  int32_t root;
  void* input;
  void* output;
  size_t bytes;  // Of the buffer, or of one part.
  size_t width;
  void (*combine)(const void* state, void* out, const void* a, const void* b, size_t count);
  const void* state;
};

struct GaveUp {};

// Gloo's collectives pass nothing of ours down to their waits.
thread_local Vigil* vigil = nullptr;

// Gloo's write to a peer that has gone raises SIGPIPE, which ends a program that does not ignore it.
// Gloo's own thread is started under this too, and keeps the mask.
class NoSigpipe {
 public:
  NoSigpipe() {
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_, &before_);
  }

  ~NoSigpipe() {
    if (sigismember(&before_, SIGPIPE)) return;
    const timespec at_once{};
    sigtimedwait(&pipe_, nullptr, &at_once);
    pthread_sigmask(SIG_UNBLOCK, &pipe_, nullptr);
  }

 private:
  sigset_t pipe_, before_;
};

// With no vigil, nothing of ours stands between `body` and Gloo.
template <typename Body>
Status guarded(Vigil* watching, Complaint* complaint, Body body) noexcept {
  std::optional<NoSigpipe> shield;
  if (watching) shield.emplace();
  auto say = [&](const char* text) { std::snprintf(complaint->text, sizeof complaint->text, "%s", text); };
  vigil = watching;
  try {
    body();
    return kDone;
  } catch (const GaveUp&) {
    return kGaveUp;
  } catch (const gloo::IoException& error) {
    say(error.what());
    return kConnectionLost;
  } catch (const std::exception& error) {
    say(error.what());
  } catch (...) {
    say("an unknown exception");
  }
  return kFailed;
}

// Stands between Gloo's collectives and its transport, so that their waits can be ended. Closing the
// connections would not do: a receive that has begun to arrive is never told of that.
class Watched final : public transport::Context {
 public:
  explicit Watched(std::shared_ptr<transport::Context> real)
      : transport::Context(real->rank, real->size), real_(std::move(real)) {}

  std::unique_ptr<transport::Pair>& getPair(int peer) override { return real_->getPair(peer); }
  std::unique_ptr<transport::Pair>& createPair(int peer) override { return real_->createPair(peer); }

  std::unique_ptr<transport::UnboundBuffer> createUnboundBuffer(void* data, size_t bytes) override {
    auto buffer = real_->createUnboundBuffer(data, bytes);
    if (!vigil) return buffer;
    return std::make_unique<Buffer>(*this, std::move(buffer));
  }

  void nudge() {
    std::lock_guard<std::mutex> lock(guard_);
    for (auto* buffer : live_) {
      buffer->abortWaitRecv();
      buffer->abortWaitSend();
    }
  }

 private:
  class Buffer final : public transport::UnboundBuffer {
   public:
    Buffer(Watched& owner, std::unique_ptr<transport::UnboundBuffer> real)
        : UnboundBuffer(real->ptr, real->size), owner_(owner), real_(std::move(real)) {
      std::lock_guard<std::mutex> lock(owner_.guard_);
      owner_.live_.push_back(this);
    }

    ~Buffer() override {
      std::lock_guard<std::mutex> lock(owner_.guard_);
      owner_.live_.erase(std::find(owner_.live_.begin(), owner_.live_.end(), this));
    }

    bool waitRecv(int* peer, Milliseconds) override {
      return persist(sources_, peer, [&](int* done) { return real_->waitRecv(done, kForever); });
    }
    bool waitSend(int* peer, Milliseconds) override {
      return persist(targets_, peer, [&](int* done) { return real_->waitSend(done, kForever); });
    }
    void abortWaitRecv() override { real_->abortWaitRecv(); }
    void abortWaitSend() override { real_->abortWaitSend(); }

    void send(int peer, uint64_t slot, size_t offset, size_t bytes) override {
      targets_.push_back(peer);
      real_->send(peer, slot, offset, bytes);
      vigil->bytes_sent += bytes == kUnspecifiedByteCount ? size - offset : bytes;
    }
    void recv(int peer, uint64_t slot, size_t offset, size_t bytes) override {
      sources_.push_back(peer);
      real_->recv(peer, slot, offset, bytes);
    }
    void recv(std::vector<int> peers, uint64_t slot, size_t offset, size_t bytes) override {
      sources_.insert(sources_.end(), peers.begin(), peers.end());
      real_->recv(std::move(peers), slot, offset, bytes);
    }

   private:
    // Gloo tells only the latest peer that is done, so `awaited` may keep some others that are.
    template <typename Wait>
    static bool persist(std::vector<int32_t>& awaited, int* peer, Wait wait) {
      int done = -1;
      for (bool fresh = true; !wait(&done); fresh = false) {
        if (!vigil->goes_on(vigil->state, fresh, awaited.data(), awaited.size())) throw GaveUp{};
      }
      const auto entry = std::find(awaited.begin(), awaited.end(), done);
      if (entry != awaited.end()) awaited.erase(entry);
      if (peer) *peer = done;
      return true;
    }

    Watched& owner_;
    std::unique_ptr<transport::UnboundBuffer> real_;
    std::vector<int32_t> sources_, targets_;
  };

  std::shared_ptr<transport::Context> real_;
  std::mutex guard_;
  std::vector<Buffer*> live_;
};

class Store final : public gloo::rendezvous::Store {
 public:
  // Null once the mesh is connected: Gloo may keep the store for longer than our caller does.
  const Meeting* meeting = nullptr;

  void set(const std::string& key, const Bytes& value) override {
    if (!meeting || !meeting->set(meeting->store, key.c_str(), value.data(), value.size())) throw GaveUp{};
  }

  Bytes get(const std::string& key) override {
    size_t len = 0;
    const char* value = meeting ? meeting->get(meeting->store, key.c_str(), &len) : nullptr;
    if (!value) throw std::runtime_error("no rank has set the key " + key);
    return Bytes(value, value + len);
  }

  // `set` returns only when every rank has set its key.
  using gloo::rendezvous::Store::wait;
  void wait(const std::vector<std::string>&) override {}
};

std::shared_ptr<transport::Device> open_ibverbs() {
#if GLOO_HAVE_TRANSPORT_IBVERBS
  const auto names = transport::ibverbs::getDeviceNames();
  if (names.empty()) throw std::runtime_error("this host has no InfiniBand or RoCE device");
  auto device = transport::ibverbs::CreateDevice({names[0], 1, 0});
  try {
    char byte = 0;
    device->createContext(0, 1)->createUnboundBuffer(&byte, 1);
  } catch (const gloo::InvalidOperationException&) {
    throw std::runtime_error("this Gloo is too old to run its collectives over ibverbs");
  }
  return device;
#else
  throw std::runtime_error("this Gloo was built without ibverbs");
#endif
}

class Mesh final : public gloo::rendezvous::Context {
 public:
  explicit Mesh(const Meeting& meeting) : gloo::rendezvous::Context(meeting.rank, meeting.ranks) {
    transport::tcp::attr where{};
    where.hostname = meeting.address ? meeting.address : "";
    auto device = meeting.address ? transport::tcp::CreateDevice(where) : open_ibverbs();
    auto store = std::make_shared<Store>();
    store->meeting = &meeting;
    setTimeout(Milliseconds(meeting.timeout_ms));
#ifdef GLOO_SHARED_STORE
    connectFullMesh(store, device);
#else
    connectFullMesh(*store, device);
#endif
    store->meeting = nullptr;
    transportContext_ = std::make_shared<Watched>(std::move(transportContext_));
  }

  void nudge() { static_cast<Watched&>(*transportContext_).nudge(); }
};

struct Handle {
  std::shared_ptr<Mesh> mesh;
};

// Gloo needs only the width of an element, so that it never cuts one in two.
template <typename Element, typename Options>
void describe_reduction(Options& options, const Call& call) {
  const size_t count = call.bytes / sizeof(Element);
  if (call.input != call.output) options.setInput(static_cast<Element*>(call.input), count);
  options.setOutput(static_cast<Element*>(call.output), count);
  options.setReduceFunction(
      [&call](void* out, const void* a, const void* b, size_t n) { call.combine(call.state, out, a, b, n); });
}

template <typename Options>
void describe_reduction(Options& options, const Call& call) {
  switch (call.width) {
    case 1: return describe_reduction<uint8_t>(options, call);
    case 2: return describe_reduction<uint16_t>(options, call);
    case 4: return describe_reduction<uint32_t>(options, call);
    case 8: return describe_reduction<uint64_t>(options, call);
  }
  throw std::invalid_argument("no element has that width");
}

void run(const std::shared_ptr<gloo::Context>& mesh, const Call& call) {
  auto *input = static_cast<char*>(call.input), *output = static_cast<char*>(call.output);
  const size_t part = call.bytes, whole = part * mesh->size;
  const bool is_root = mesh->rank == call.root;
  switch (call.kind) {
    case kBarrier: {
      gloo::BarrierOptions options(mesh);
      return gloo::barrier(options);
    }
    case kBroadcast: {
      gloo::BroadcastOptions options(mesh);
      options.setOutput(output, part);
      options.setRoot(call.root);
      return gloo::broadcast(options);
    }
    case kAllReduce: {
      gloo::AllreduceOptions options(mesh);
      describe_reduction(options, call);
      return gloo::allreduce(options);
    }
    case kReduce: {
      gloo::ReduceOptions options(mesh);
      describe_reduction(options, call);
      options.setRoot(call.root);
      return gloo::reduce(options);
    }
    case kAllGather: {
      gloo::AllgatherOptions options(mesh);
      if (input != output + part * mesh->rank) options.setInput(input, part);
      options.setOutput(output, whole);
      return gloo::allgather(options);
    }
    case kGather: {
      gloo::GatherOptions options(mesh);
      options.setInput(input, part);
      if (is_root) options.setOutput(output, whole);
      options.setRoot(call.root);
      return gloo::gather(options);
    }
    case kScatter: {
      gloo::ScatterOptions options(mesh);
      std::vector<char*> parts;
      for (int peer = 0; is_root && peer < mesh->size; peer++) parts.push_back(input + part * peer);
      if (is_root) options.setInputs(parts, part);
      options.setOutput(output, part);
      options.setRoot(call.root);
      return gloo::scatter(options);
    }
    case kAllToAll: {
      gloo::AlltoallOptions options(mesh);
      options.setInput(input, whole);
      options.setOutput(output, whole);
      return gloo::alltoall(options);
    }
  }
  throw std::invalid_argument("there is no such collective");
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// Raise it with any change to this interface.
EXPORT uint32_t oxcl_gloo_interface() noexcept { return 2; }

EXPORT uint32_t oxcl_gloo_version() noexcept { return GLOO_VERSION; }

// The file that Gloo's code comes from, which is this one if Gloo was linked into it.
EXPORT const char* oxcl_gloo_file() noexcept {
  Dl_info info{};
  return dladdr(reinterpret_cast<void*>(&gloo::barrier), &info) && info.dli_fname ? info.dli_fname : "";
}

EXPORT Status oxcl_gloo_check_ibverbs(Complaint* complaint) noexcept {
  return guarded(nullptr, complaint, [] { open_ibverbs(); });
}

EXPORT Status oxcl_gloo_connect(const Meeting* meeting, void** handle, Complaint* complaint) noexcept {
  NoSigpipe shield;
  return guarded(nullptr, complaint, [&] { *handle = new Handle{std::make_shared<Mesh>(*meeting)}; });
}

EXPORT Status oxcl_gloo_run(void* handle, const Call* call, Vigil* watching, Complaint* complaint) noexcept {
  return guarded(watching, complaint, [&] { run(static_cast<Handle*>(handle)->mesh, *call); });
}

EXPORT Status oxcl_gloo_post(void* handle, bool is_send, int32_t peer, uint64_t slot, void* data, size_t bytes,
                             void** message, Complaint* complaint) noexcept {
  Vigil until_waited_for{};
  return guarded(&until_waited_for, complaint, [&] {
    auto buffer = static_cast<Handle*>(handle)->mesh->createUnboundBuffer(data, bytes);
    is_send ? buffer->send(peer, slot) : buffer->recv(peer, slot);
    *message = buffer.release();
  });
}

EXPORT Status oxcl_gloo_wait(void* message, bool is_send, Vigil* watching, Complaint* complaint) noexcept {
  auto* buffer = static_cast<transport::UnboundBuffer*>(message);
  return guarded(watching, complaint, [&] { is_send ? buffer->waitSend() : buffer->waitRecv(); });
}

// Afterwards Gloo does not touch the message's memory, whether or not it has arrived.
EXPORT void oxcl_gloo_release(void* message) noexcept { delete static_cast<transport::UnboundBuffer*>(message); }

EXPORT void oxcl_gloo_nudge(void* handle) noexcept { static_cast<Handle*>(handle)->mesh->nudge(); }

EXPORT void oxcl_gloo_sever(void* handle) noexcept {
  Complaint ignored;
  guarded(nullptr, &ignored, [&] { static_cast<Handle*>(handle)->mesh->closeConnections(); });
}

EXPORT void oxcl_gloo_destroy(void* handle) noexcept { delete static_cast<Handle*>(handle); }
