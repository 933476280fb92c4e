# llama-cpp-python forces this on, though it loads nothing from it.
set(LLAMA_BUILD_COMMON OFF)
