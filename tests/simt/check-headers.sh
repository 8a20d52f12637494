#!/usr/bin/env bash
# check-headers.sh TOOLKIT_INCLUDE_DIR COMPILER...
# Compiles the test double's constants and prototypes after the toolkit's own headers, so that a
# different value, type or versioned name is an error.
set -euo pipefail
toolkit=$1
shift
ours=$(dirname "$0")/../../gpu/sim/include

skip() {
	echo "simt-headers: skipped: $1"
	[[ ${CI:-} != true ]]
	exit
}

[[ -f $toolkit/cuda.h ]] || skip "there is no $toolkit/cuda.h"
version=$(sed -n 's/^#define CUDA_VERSION //p' "$toolkit/cuda.h")
((version >= 13000)) || skip "the test double follows CUDA 13, and the toolkit is older"

# Each prototype is declared again, without its default arguments, once its name is known to exist.
checks=$(perl -0777 -ne '
	print "static_assert((int)$1 == $2);\n" while /^\t(\w+) = (-?\d+),$/mg;
	print "static_assert(&$1 == &$2);\n" while /^#define (cu\w+) (cu\w+)$/mg;
	s/#ifdef __CUDA__.*?#endif//s;
	while (/^((?:CUresult |cudaError_t |const char \*)(cu\w+)\([^)]*\));/mg) {
		my ($prototype, $name) = ($1, $2);
		print "using ::$name; extern \"C\" ", $prototype =~ s/ =\s+\w+//gr, ";\n";
	}' "$ours/cuda.h" "$ours/cuda_runtime.h")
printf '#include <cuda.h>\n#include <cuda_runtime_api.h>\n%s\n' "$checks" |
	"$@" -std=gnu++17 -isystem "$toolkit" -fsyntax-only -x c++ -
echo "simt-headers: $(wc -l <<<"$checks") declarations agree with $toolkit"
