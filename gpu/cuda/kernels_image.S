/* Puts the compiled kernels, if there are any, into the library. */
	.section .rodata
	.globl gpu_kernels, gpu_kernels_end
	.hidden gpu_kernels, gpu_kernels_end
	.balign 64
gpu_kernels:
#ifdef KERNELS
	.incbin KERNELS
#endif
	.byte 0
gpu_kernels_end:
	.section .note.GNU-stack, "", %progbits
