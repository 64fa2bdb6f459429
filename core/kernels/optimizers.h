#pragma once

#define PULLBACK_OPTIMIZERS_KERNELS(X)
