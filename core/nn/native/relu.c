// ReLU and the dropout after it, in one pass each way.
#include <stdint.h>

// x and out are [rows, width]; the mask's rows are `stride` apart.
void dropped_relu(int64_t threads, int64_t rows, int64_t width, int64_t stride, const float *x, const float *mask,
                  float *out) {
#pragma omp parallel for num_threads(threads)
    for (int64_t row = 0; row < rows; row++)
#pragma omp simd
        for (int64_t c = 0; c < width; c++) {
            float value = x[row * width + c];
            out[row * width + c] = (value < 0 ? 0 : value) * mask[row * stride + c];
        }
}

// An output is zero wherever it was cut off or dropped, so neither the input nor the mask is needed.
void dropped_relu_backward(int64_t threads, int64_t size, float scale, const float *out, const float *grad_out,
                           float *grad) {
#pragma omp parallel for simd num_threads(threads)
    for (int64_t i = 0; i < size; i++) grad[i] = grad_out[i] * (out[i] <= 0 ? 0 : scale);
}
