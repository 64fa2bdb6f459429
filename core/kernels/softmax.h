#pragma once

#define PULLBACK_SOFTMAX_KERNELS(X)
