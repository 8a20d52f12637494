/* What simtcc.py turns <<<...>>> and extern "C" kernels into. */
#ifndef SIMT_LAUNCH_H
#define SIMT_LAUNCH_H

#include <utility>

#include "simt_device.h"

struct CUstream_st;

namespace simt
{
/* A kernel with a copy of its arguments. Every lane runs it once. */
struct Call {
	virtual void run() const = 0;
	virtual ~Call() = default;
};

struct Config {
	dim3 grid, block;
	size_t shared_bytes;
	CUstream_st *stream;

	Config(dim3 g, dim3 b, size_t shared = 0, CUstream_st *s = nullptr)
	    : grid(g), block(b), shared_bytes(shared), stream(s)
	{
	}
};

/* Takes over `call`. An error goes to cudaGetLastError(). */
void launch(const char *name, const Config &config, Call *call);

/* Makes a Call from cuLaunchKernel()'s array of arguments. */
using Binder = Call *(*)(void **params);
bool register_kernel(const char *name, Binder binder);

template <class Kernel, class... Args> Call *bind(Kernel kernel, Args... args)
{
	auto body = [=] { kernel(args...); };
	struct Bound : Call {
		decltype(body) function;

		explicit Bound(decltype(body) f) : function(f)
		{
		}
		void run() const override
		{
			function();
		}
	};

	return new Bound(body);
}

template <class... Params, size_t... i>
Call *bind_array(void (*kernel)(Params...), [[maybe_unused]] void **params,
		 std::index_sequence<i...>)
{
	if (sizeof...(Params) && !params)
		return nullptr;
	return simt::bind(kernel, *static_cast<Params *>(params[i])...);
}

template <class... Params> Call *bind_array(void (*kernel)(Params...), void **params)
{
	return bind_array(kernel, params, std::index_sequence_for<Params...>());
}

/* Can be called only with a name that stands for one function. */
struct OneFunction {
	template <class... Params> auto operator()(void (*kernel)(Params...)) const
	{
		return kernel;
	}
};

template <class... Params>
auto typed_launcher(const char *name, const Config &config, void (*kernel)(Params...))
{
	return [=](Params... args) { launch(name, config, simt::bind(kernel, args...)); };
}

/* Returns a function that takes the kernel's arguments. Where the name stands for one function it
 * has that function's parameters, so NULL and braces convert; otherwise the arguments choose. */
template <class Resolve, class Forward>
auto launcher(const char *name, [[maybe_unused]] Resolve resolve, [[maybe_unused]] Forward forward,
	      const Config &config)
{
	if constexpr (std::is_invocable_v<Resolve, OneFunction>)
		return typed_launcher(name, config, resolve(OneFunction()));
	else
		return [=](auto... args) { launch(name, config, simt::bind(forward, args...)); };
}
} // namespace simt

#endif
