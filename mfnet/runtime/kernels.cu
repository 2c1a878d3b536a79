// Resizing on the device. One thread makes one output pixel; every argument is 64 bits wide.
typedef long long i64;
typedef unsigned char u8;

// Pillow's bilinear filter along one axis: a triangle that widens when shrinking.
// Places are counted in units of 1 / (2 to) of a source pixel, so they are whole numbers: exact,
// with no doubles, which a GeForce computes at 1/64 of its speed. They fit 32 bits while
// from x to is under 2^29.
struct Taps {
    int first, count;
    float start, step, gain;

    __device__ Taps(int index, int from, int to) {
        int pixel = 2 * to, support = 2 * (from > to ? from : to), centre = (2 * index + 1) * from;
        int end = (centre + support + to) / pixel;
        first = (centre - support + to) / pixel;
        if (first < 0) first = 0;
        count = (end < from ? end : from) - first;
        start = (float)(first * pixel + to - centre) / support;
        step = (float)pixel / support;
        gain = 1;
        float sum = 0;
        for (int tap = 0; tap < count; tap++) sum += weight(tap);
        gain = 1 / sum;
    }

    __device__ float weight(int tap) const {
        return gain * fmaxf(0.f, 1 - fabsf(start + tap * step));
    }
};

__device__ float to_byte(float value) { return fminf(255.f, fmaxf(0.f, floorf(value + 0.5f))); }

// A frame with any strides to tall x wide x 3 RGB. `yuv` is null, or NV12's 3 x 4 colour matrix.
// Rows are rounded to bytes before columns are mixed, as Pillow does.
extern "C" __global__ void shrink(const u8* frame, i64 height, i64 width, i64 row, i64 column,
                                  i64 channel, const float* yuv, u8* out, i64 tall, i64 wide) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= wide || y >= tall) return;
    Taps across(x, width, wide), down(y, height, tall);
    float total[3] = {0, 0, 0};
    for (int j = 0; j < down.count; j++) {
        i64 v = down.first + j;
        float line[3] = {0, 0, 0};
        for (int i = 0; i < across.count; i++) {
            i64 u = across.first + i;
            const u8* pixel = frame + v * row + u * column;
            float weight = across.weight(i);
            for (int c = 0; c < 3; c++) {
                if (yuv) {
                    const u8* chroma = frame + (height + v / 2) * row + (u & ~1LL) * column;
                    const float* m = yuv + 4 * c;
                    float value = m[0] * pixel[0] + m[1] * chroma[0] + m[2] * chroma[column] + m[3];
                    line[c] += weight * to_byte(value);
                } else {
                    line[c] += weight * pixel[c * channel];
                }
            }
        }
        for (int c = 0; c < 3; c++) total[c] += down.weight(j) * to_byte(line[c]);
    }
    for (int c = 0; c < 3; c++) out[(y * wide + x) * 3 + c] = (u8)to_byte(total[c]);
}

// tall x wide logits to a mask with any strides: plain bilinear, then sigmoid x 255.
// A logit that is not finite sets `fault`.
extern "C" __global__ void enlarge(const float* logits, i64 tall, i64 wide, u8* mask, i64 height,
                                   i64 width, i64 row, i64 column, u8* fault) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    float u = fmaxf(0.f, (x + 0.5f) * wide / width - 0.5f);
    float v = fmaxf(0.f, (y + 0.5f) * tall / height - 0.5f);
    int left = (int)u, top = (int)v, right = left + 1 < wide ? left + 1 : left;
    const float* upper = logits + top * wide;
    const float* lower = top + 1 < tall ? upper + wide : upper;
    float above = upper[left] + (u - left) * (upper[right] - upper[left]);
    float below = lower[left] + (u - left) * (lower[right] - lower[left]);
    float logit = above + (v - top) * (below - above);
    if (!(fabsf(logit) < 3e38f)) *fault = 1;
    mask[y * row + x * column] = (u8)to_byte(255 / (1 + expf(-logit)));
}
