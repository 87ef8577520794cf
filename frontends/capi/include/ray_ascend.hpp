// ray-ascend for C++17: move-only owners of the handles of ray_ascend.h, which states each call's
// rules. A failure throws ray_ascend::Error. No C++ type enters the library, so either of
// libstdc++'s ABIs will do.
// SPDX-License-Identifier: Apache-2.0

#ifndef RAY_ASCEND_HPP
#define RAY_ASCEND_HPP

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "ray_ascend.h"

namespace ray_ascend {

class Error : public std::runtime_error {
 public:
  Error(ray_ascend_status status, const std::string& text) : runtime_error(text), status_(status) {}
  ray_ascend_status status() const noexcept { return status_; }

 private:
  ray_ascend_status status_;
};

// Throws unless a C function succeeded.
inline void check(ray_ascend_status status) {
  if (status != RAY_ASCEND_OK) throw Error(status, ray_ascend_last_error());
}

// The dtype of an arithmetic type. Specialize it for others, such as your own float16.
template <class T> inline constexpr ray_ascend_dtype dtype_of = 0;
template <> inline constexpr ray_ascend_dtype dtype_of<bool> = RAY_ASCEND_BOOL;
template <> inline constexpr ray_ascend_dtype dtype_of<int8_t> = RAY_ASCEND_INT8;
template <> inline constexpr ray_ascend_dtype dtype_of<int16_t> = RAY_ASCEND_INT16;
template <> inline constexpr ray_ascend_dtype dtype_of<int32_t> = RAY_ASCEND_INT32;
template <> inline constexpr ray_ascend_dtype dtype_of<int64_t> = RAY_ASCEND_INT64;
template <> inline constexpr ray_ascend_dtype dtype_of<uint8_t> = RAY_ASCEND_UINT8;
template <> inline constexpr ray_ascend_dtype dtype_of<uint16_t> = RAY_ASCEND_UINT16;
template <> inline constexpr ray_ascend_dtype dtype_of<uint32_t> = RAY_ASCEND_UINT32;
template <> inline constexpr ray_ascend_dtype dtype_of<uint64_t> = RAY_ASCEND_UINT64;
template <> inline constexpr ray_ascend_dtype dtype_of<float> = RAY_ASCEND_FLOAT32;
template <> inline constexpr ray_ascend_dtype dtype_of<double> = RAY_ASCEND_FLOAT64;

namespace detail {

// Calls a C function whose last parameter is its result.
template <class Result, class Function, class... Arguments>
Result call(Function function, Arguments... arguments) {
  Result result{};
  if constexpr (std::is_class_v<Result>) result.size = sizeof result;
  check(function(arguments..., &result));
  return result;
}

template <class Raw, void (*Free)(Raw*)>
class Handle {
 public:
  Handle() = default;
  // Takes over a C handle.
  explicit Handle(Raw* raw) noexcept : raw_(raw) {}
  // Lends the C handle.
  Raw* raw() const noexcept { return raw_.get(); }
  // Gives up the C handle, which the caller must free.
  Raw* into_raw() noexcept { return raw_.release(); }
  explicit operator bool() const noexcept { return raw_ != nullptr; }

 private:
  struct Deleter {
    void operator()(Raw* raw) const noexcept { Free(raw); }
  };
  std::unique_ptr<Raw, Deleter> raw_;
};

// A C options struct with its size and defaults.
template <class Raw>
struct Options : Raw {
  Options() : Raw{} { this->size = sizeof(Raw); }
};

}  // namespace detail

using Shape = std::vector<int64_t>;
using GroupOptions = detail::Options<ray_ascend_group_options>;
using ClientOptions = detail::Options<ray_ascend_client_options>;
using PutOptions = detail::Options<ray_ascend_put_options>;
using PublishOptions = detail::Options<ray_ascend_publish_options>;
using PullOptions = detail::Options<ray_ascend_pull_options>;
using SendOptions = detail::Options<ray_ascend_send_options>;
using ReceiveOptions = detail::Options<ray_ascend_receive_options>;

inline int32_t device_count() { return detail::call<int32_t>(ray_ascend_device_count); }
inline ray_ascend_device find_device(uint32_t physical_id) {
  return detail::call<ray_ascend_device>(ray_ascend_device_find, physical_id);
}
inline ray_ascend_device_info describe_device(ray_ascend_device device) {
  return detail::call<ray_ascend_device_info>(ray_ascend_device_describe, device);
}
inline void trim_device(ray_ascend_device device) { check(ray_ascend_device_trim(device)); }

class Tensor : public detail::Handle<ray_ascend_tensor, ray_ascend_tensor_free> {
 public:
  using Handle::Handle;

  static Tensor zeros(ray_ascend_device device, ray_ascend_dtype dtype, const Shape& shape) {
    return make(ray_ascend_tensor_zeros, device, dtype, shape.data(), shape.size());
  }
  template <class T>
  static Tensor from_vector(ray_ascend_device device, const std::vector<T>& elements) {
    Tensor tensor = zeros(device, dtype_of<T>, {static_cast<int64_t>(elements.size())});
    tensor.write(elements.data(), elements.size() * sizeof(T));
    return tensor;
  }
  // The caller's memory. `owner` is kept for as long as that is in use.
  static Tensor wrap(ray_ascend_device device, ray_ascend_dtype dtype, const Shape& shape,
                     void* data, std::shared_ptr<void> owner = {}) {
    auto release = [](void* kept) { delete static_cast<std::shared_ptr<void>*>(kept); };
    return make(ray_ascend_tensor_wrap, device, dtype, shape.data(), shape.size(), data, +release,
                new std::shared_ptr<void>(std::move(owner)));
  }
  static Tensor from_dlpack(DLManagedTensorVersioned* managed) {
    return make(ray_ascend_tensor_from_dlpack, managed);
  }
  static Tensor from_dlpack(DLManagedTensor* managed) {
    return make(ray_ascend_tensor_from_legacy_dlpack, managed);
  }
  DLManagedTensorVersioned* to_dlpack() {
    return detail::call<DLManagedTensorVersioned*>(ray_ascend_tensor_to_dlpack, raw());
  }
  DLManagedTensor* to_legacy_dlpack() {
    return detail::call<DLManagedTensor*>(ray_ascend_tensor_to_legacy_dlpack, raw());
  }

  ray_ascend_dtype dtype() const { return info().dtype; }
  ray_ascend_device device() const { return info().device; }
  size_t elements() const { return info().elements; }
  size_t bytes() const { return info().bytes; }
  Shape shape() const {
    auto described = info();
    return Shape(described.shape, described.shape + described.ndim);
  }

  // `T` is void, or matches the dtype.
  template <class T = void>
  const T* data() const {
    expect<T>();
    return static_cast<const T*>(detail::call<const void*>(ray_ascend_tensor_data, raw()));
  }
  template <class T = void>
  T* mutable_data() {
    expect<T>();
    return static_cast<T*>(detail::call<void*>(ray_ascend_tensor_mutable_data, raw()));
  }
  template <class T>
  std::vector<T> to_vector() const {
    expect<T>();
    std::vector<T> copy(elements());
    read(copy.data(), copy.size() * sizeof(T));
    return copy;
  }
  void read(void* data, size_t bytes) const { check(ray_ascend_tensor_read(raw(), data, bytes)); }
  void write(const void* data, size_t bytes) { check(ray_ascend_tensor_write(raw(), data, bytes)); }
  void copy_from(const Tensor& input) { check(ray_ascend_tensor_copy(input.raw(), raw())); }

 private:
  template <class... Arguments>
  static Tensor make(Arguments... arguments) {
    return Tensor(detail::call<ray_ascend_tensor*>(arguments...));
  }
  ray_ascend_tensor_info info() const {
    return detail::call<ray_ascend_tensor_info>(ray_ascend_tensor_describe, raw());
  }
  template <class T>
  void expect() const {
    if (!std::is_void_v<T> && dtype_of<T> != dtype()) {
      throw Error(RAY_ASCEND_ERROR_INVALID_ARGUMENT,
                  "the tensor holds another type: ask for the one of its dtype, or for void");
    }
  }
};

// Borrows tensors for one call, from `{a, b}` or a vector.
class TensorList {
 public:
  TensorList(std::initializer_list<std::reference_wrapper<const Tensor>> tensors) {
    for (const Tensor& tensor : tensors) raw_.push_back(tensor.raw());
  }
  TensorList(const std::vector<Tensor>& tensors) {
    for (const Tensor& tensor : tensors) raw_.push_back(tensor.raw());
  }
  ray_ascend_tensor* const* data() const noexcept { return raw_.data(); }
  size_t size() const noexcept { return raw_.size(); }

 private:
  std::vector<ray_ascend_tensor*> raw_;
};

// Where C takes NULL for a tensor, pass an empty `Tensor`.
class Group : public detail::Handle<ray_ascend_group, ray_ascend_group_free> {
 public:
  using Handle::Handle;
  using Counts = std::vector<size_t>;
  using Op = ray_ascend_op;
  using Stream = ray_ascend_stream;
  using Transfers = std::vector<ray_ascend_transfer>;

  static Group join(ray_ascend_device device, const GroupOptions& options = {}) {
    return Group(detail::call<ray_ascend_group*>(ray_ascend_group_join, device, &options));
  }
  size_t rank() const { return detail::call<size_t>(ray_ascend_group_rank, raw()); }
  size_t world_size() const { return detail::call<size_t>(ray_ascend_group_world_size, raw()); }
  void synchronize() const { check(ray_ascend_group_synchronize(raw())); }
  void poison(const std::string& reason) const {
    check(ray_ascend_group_poison(raw(), reason.c_str()));
  }

  void all_reduce(const Tensor& input, Tensor& output, Op op, Stream stream = {}) const {
    check(ray_ascend_all_reduce(raw(), input.raw(), output.raw(), op, stream));
  }
  void all_reduce_many(const TensorList& tensors, Op op, Stream stream = {}) const {
    check(ray_ascend_all_reduce_many(raw(), tensors.data(), tensors.size(), op, stream));
  }
  void reduce(const Tensor& input, Tensor& output, Op op, size_t root, Stream stream = {}) const {
    check(ray_ascend_reduce(raw(), input.raw(), output.raw(), op, root, stream));
  }
  void reduce_scatter(const Tensor& input, Tensor& output, Op op, Stream stream = {}) const {
    check(ray_ascend_reduce_scatter(raw(), input.raw(), output.raw(), op, stream));
  }
  void reduce_scatter_list(const TensorList& inputs, Tensor& output, Op op,
                           Stream stream = {}) const {
    check(ray_ascend_reduce_scatter_list(raw(), inputs.data(), inputs.size(), output.raw(), op,
                                         stream));
  }
  void reduce_scatter_v(const Tensor& input, Tensor& output, const Counts& counts, Op op,
                        Stream stream = {}) const {
    check(ray_ascend_reduce_scatter_v(raw(), input.raw(), output.raw(), counts.data(),
                                      counts.size(), op, stream));
  }
  void barrier(Stream stream = {}) const { check(ray_ascend_barrier(raw(), stream)); }

  void broadcast(Tensor& tensor, size_t root, Stream stream = {}) const {
    check(ray_ascend_broadcast(raw(), tensor.raw(), root, stream));
  }
  void broadcast_many(const TensorList& tensors, size_t root, Stream stream = {}) const {
    check(ray_ascend_broadcast_many(raw(), tensors.data(), tensors.size(), root, stream));
  }
  void all_gather(const Tensor& input, Tensor& output, Stream stream = {}) const {
    check(ray_ascend_all_gather(raw(), input.raw(), output.raw(), stream));
  }
  void all_gather_list(const Tensor& input, const TensorList& outputs, Stream stream = {}) const {
    check(ray_ascend_all_gather_list(raw(), input.raw(), outputs.data(), outputs.size(), stream));
  }
  void all_gather_v(const Tensor& input, Tensor& output, const Counts& counts,
                    Stream stream = {}) const {
    check(ray_ascend_all_gather_v(raw(), input.raw(), output.raw(), counts.data(), counts.size(),
                                  stream));
  }
  void gather(const Tensor& input, Tensor& output, size_t root, Stream stream = {}) const {
    check(ray_ascend_gather(raw(), input.raw(), output.raw(), root, stream));
  }
  void scatter(const Tensor& input, Tensor& output, size_t root, Stream stream = {}) const {
    check(ray_ascend_scatter(raw(), input.raw(), output.raw(), root, stream));
  }
  void all_to_all(const Tensor& input, Tensor& output, Stream stream = {}) const {
    check(ray_ascend_all_to_all(raw(), input.raw(), output.raw(), stream));
  }
  void all_to_all_v(const Tensor& input, Tensor& output, const Counts& input_counts,
                    const Counts& output_counts, Stream stream = {}) const {
    if (input_counts.size() != output_counts.size()) {
      throw Error(RAY_ASCEND_ERROR_INVALID_ARGUMENT, "both lists need one count for each rank");
    }
    check(ray_ascend_all_to_all_v(raw(), input.raw(), output.raw(), input_counts.data(),
                                  output_counts.data(), input_counts.size(), stream));
  }

  void send(const Tensor& tensor, size_t peer, Stream stream = {}) const {
    check(ray_ascend_send(raw(), tensor.raw(), peer, stream));
  }
  void recv(Tensor& tensor, size_t peer, Stream stream = {}) const {
    check(ray_ascend_recv(raw(), tensor.raw(), peer, stream));
  }
  void exchange(const Transfers& sends, const Transfers& receives, Stream stream = {}) const {
    check(ray_ascend_exchange(raw(), sends.data(), sends.size(), receives.data(), receives.size(),
                              stream));
  }
};

class [[nodiscard]] Owner : public detail::Handle<ray_ascend_owner, ray_ascend_owner_free> {
 public:
  using Handle::Handle;

  std::string handle() const { return detail::call<const char*>(ray_ascend_owner_handle, raw()); }
  void release() { check(ray_ascend_owner_release(raw())); }
  void detach(uint64_t ttl_ms) { check(ray_ascend_owner_detach(raw(), ttl_ms)); }
};

// With no `names`, the tensors are a list.
class Client : public detail::Handle<ray_ascend_client, ray_ascend_client_free> {
 public:
  using Handle::Handle;
  using Names = std::vector<std::string>;

  static Client connect(const ClientOptions& options = {}) {
    return Client(detail::call<ray_ascend_client*>(ray_ascend_client_connect, &options));
  }
  static Client find() { return Client(detail::call<ray_ascend_client*>(ray_ascend_client_find)); }
  Owner put(const TensorList& tensors, const Names& names = {},
            const PutOptions& options = {}) const {
    auto texts = c_strings(names, tensors);
    return Owner(detail::call<ray_ascend_owner*>(ray_ascend_put, raw(), or_null(texts),
                                                 tensors.data(), tensors.size(), &options));
  }
  // Each name with its tensor, in the order of the put.
  using Named = std::vector<std::pair<std::string, Tensor>>;

  Named get(const std::string& handle, ray_ascend_device device = RAY_ASCEND_CPU) const {
    return unpack(
        List(detail::call<ray_ascend_tensors*>(ray_ascend_get, raw(), handle.c_str(), device)));
  }
  Named get_rows(const std::string& handle, const std::vector<size_t>& rows) const {
    return unpack(List(detail::call<ray_ascend_tensors*>(ray_ascend_get_rows, raw(), handle.c_str(),
                                                         rows.data(), rows.size())));
  }
  std::vector<Named> get_many(const std::vector<std::string>& handles) const {
    std::vector<const char*> texts;
    for (const auto& handle : handles) texts.push_back(handle.c_str());
    std::vector<ray_ascend_tensors*> got(handles.size());
    check(ray_ascend_get_many(raw(), texts.data(), texts.size(), got.data()));
    std::vector<Named> objects;
    for (const List& list : std::vector<List>(got.begin(), got.end())) objects.push_back(unpack(list));
    return objects;
  }
  void get_into(const std::string& handle, const TensorList& tensors,
                const Names& names = {}) const {
    auto texts = c_strings(names, tensors);
    check(ray_ascend_get_into(raw(), handle.c_str(), or_null(texts), tensors.data(),
                              tensors.size()));
  }
  void remove(const std::string& handle) const { check(ray_ascend_delete(raw(), handle.c_str())); }
  std::optional<uint64_t> newest(const std::string& weights) const {
    uint64_t has_version = 0, version = 0;
    check(ray_ascend_weights_newest(raw(), weights.c_str(), &has_version, &version));
    return has_version ? std::optional(version) : std::nullopt;
  }
  // A CPU tensor of zeros for each one that is published.
  Named allocate(const std::string& weights, const PullOptions& options = {}) const {
    return unpack(List(detail::call<ray_ascend_tensors*>(ray_ascend_weights_allocate, raw(),
                                                         weights.c_str(), &options)));
  }
  void withdraw(const std::string& weights) const {
    check(ray_ascend_weights_withdraw(raw(), weights.c_str()));
  }

 private:
  friend class Weights;
  using List = detail::Handle<ray_ascend_tensors, ray_ascend_tensors_free>;

  static Named unpack(const List& list) {
    Named named(detail::call<size_t>(ray_ascend_tensors_count, list.raw()));
    for (size_t at = 0; at < named.size(); ++at) {
      named[at] = {detail::call<const char*>(ray_ascend_tensors_name, list.raw(), at),
                   Tensor(detail::call<ray_ascend_tensor*>(ray_ascend_tensors_at, list.raw(), at))};
    }
    return named;
  }
  static std::vector<const char*> c_strings(const Names& names, const TensorList& tensors) {
    if (!names.empty() && names.size() != tensors.size()) {
      throw Error(RAY_ASCEND_ERROR_INVALID_ARGUMENT, "give one name for each tensor, or none");
    }
    std::vector<const char*> texts;
    for (const std::string& name : names) texts.push_back(name.c_str());
    return texts;
  }
  static const char* const* or_null(const std::vector<const char*>& texts) {
    return texts.empty() ? nullptr : texts.data();
  }
};

// As ray_ascend_piece, where an empty list stands for NULL.
struct Piece {
  std::string name;
  Shape shape, offset = {}, extent = {}, at = {}, axes = {};
};

class Layout : public detail::Handle<ray_ascend_layout, ray_ascend_layout_free> {
 public:
  using Handle::Handle;

  static Layout create() { return Layout(detail::call<ray_ascend_layout*>(ray_ascend_layout_new)); }
  static Layout vllm(const std::string& config_json, size_t rank, size_t size) {
    return Layout(
        detail::call<ray_ascend_layout*>(ray_ascend_layout_vllm, config_json.c_str(), rank, size));
  }
  void add_fsdp2(const std::string& name, const Shape& shape, size_t rank, size_t world_size) {
    check(ray_ascend_layout_add_fsdp2(raw(), name.c_str(), shape.data(), shape.size(), rank,
                                      world_size));
  }
  void add(const std::string& name, const Shape& shape, const std::vector<Piece>& pieces) {
    std::vector<ray_ascend_piece> plain;
    for (const Piece& piece : pieces) {
      size_t ndim = piece.shape.size();
      plain.push_back({piece.name.c_str(), piece.shape.data(), ndim, or_null(piece.offset, ndim),
                       or_null(piece.extent, ndim), or_null(piece.at, shape.size()),
                       or_null(piece.axes, ndim)});
    }
    check(ray_ascend_layout_add(raw(), name.c_str(), shape.data(), shape.size(), plain.data(),
                                plain.size()));
  }
  // Each local tensor's name and shape, in name order.
  std::vector<std::pair<std::string, Shape>> tensors() const {
    std::vector<std::pair<std::string, Shape>> all(
        detail::call<size_t>(ray_ascend_layout_count, raw()));
    for (size_t at = 0; at < all.size(); ++at) {
      auto info = detail::call<ray_ascend_layout_info>(ray_ascend_layout_describe, raw(), at);
      all[at] = {info.name, Shape(info.shape, info.shape + info.ndim)};
    }
    return all;
  }

 private:
  static const int64_t* or_null(const Shape& numbers, size_t ndim) {
    if (!numbers.empty() && numbers.size() != ndim) {
      throw Error(RAY_ASCEND_ERROR_INVALID_ARGUMENT, "give a piece one number for each axis");
    }
    return numbers.empty() ? nullptr : numbers.data();
  }
};

class Prefetch : public detail::Handle<ray_ascend_prefetch, ray_ascend_prefetch_free> {
 public:
  using Handle::Handle;

  bool is_over() const { return detail::call<uint64_t>(ray_ascend_prefetch_is_over, raw()); }
  uint64_t wait() const { return detail::call<uint64_t>(ray_ascend_prefetch_wait, raw()); }
};

class Weights : public detail::Handle<ray_ascend_weights, ray_ascend_weights_free> {
 public:
  using Handle::Handle;

  static Weights create(const std::string& name, const TensorList& tensors,
                        const Client::Names& names, const Layout& layout = {}) {
    auto texts = Client::c_strings(names, tensors);
    return Weights(detail::call<ray_ascend_weights*>(ray_ascend_weights_new, name.c_str(),
                                                     layout.raw(), Client::or_null(texts),
                                                     tensors.data(), tensors.size()));
  }
  void publish(const Client& client, uint64_t version, const PublishOptions& options = {}) {
    check(ray_ascend_weights_publish(raw(), client.raw(), version, &options));
  }
  uint64_t pull(const Client& client, const PullOptions& options = {}) {
    return detail::call<uint64_t>(ray_ascend_weights_pull, raw(), client.raw(), &options);
  }
  Prefetch prefetch(const Client& client, const PullOptions& options = {}) {
    return Prefetch(detail::call<ray_ascend_prefetch*>(ray_ascend_weights_prefetch, raw(),
                                                       client.raw(), &options));
  }
  // The published tensors of which the last pull took nothing.
  Client::Names not_taken(const Client& client) const {
    Client::Names names;
    auto add = [](void* to, const char* name) { static_cast<Client::Names*>(to)->push_back(name); };
    check(ray_ascend_weights_not_taken(raw(), client.raw(), add, &names));
    return names;
  }
  void send(const Client& client, uint64_t version, const SendOptions& options = {}) {
    check(ray_ascend_weights_send(raw(), client.raw(), version, &options));
  }
  uint64_t receive(const Client& client, const ReceiveOptions& options = {}) {
    return detail::call<uint64_t>(ray_ascend_weights_receive, raw(), client.raw(), &options);
  }
  ray_ascend_weights_info describe() const {
    return detail::call<ray_ascend_weights_info>(ray_ascend_weights_describe, raw());
  }
  // The pulled or received version that the tensors hold all of.
  std::optional<uint64_t> version() const {
    auto info = describe();
    return info.has_version ? std::optional(info.version) : std::nullopt;
  }
};

}  // namespace ray_ascend

#endif  // RAY_ASCEND_HPP
