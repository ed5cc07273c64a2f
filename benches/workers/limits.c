// Reads memory as fast as one core can. It is compiled for the processor that runs it.

#include <stddef.h>
#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(64), aligned(8)));

static inline __attribute__((always_inline)) uint64_t read_streams(const line* data, size_t lines, size_t streams,
                                                                   size_t ahead, int locality) {
    // An odd length keeps the streams in different sets of the caches. The few lines left over are read last.
    size_t length = (lines / streams - 1) | 1;
    line all = {0};
    for (size_t index = 0; index < length; index++) {
        for (size_t stream = 0; stream < streams; stream++) {
            const line* next = data + stream * length + index;
            if (locality == 0) __builtin_prefetch(next + ahead, 0, 0);
            if (locality == 2) __builtin_prefetch(next + ahead, 0, 2);
            if (locality == 3) __builtin_prefetch(next + ahead, 0, 3);
            all ^= *next;
        }
    }
    for (size_t index = streams * length; index < lines; index++) all ^= data[index];
    return all[0] ^ all[1] ^ all[2] ^ all[3] ^ all[4] ^ all[5] ^ all[6] ^ all[7];
}

// The XOR of all words. Each stream prefetches `ahead` lines, with a locality of 0, 2 or 3; any other means none.
uint64_t read_all(const line* data, size_t lines, size_t streams, size_t ahead, int locality) {
    switch (locality) {
        case 0: return read_streams(data, lines, streams, ahead, 0);
        case 2: return read_streams(data, lines, streams, ahead, 2);
        case 3: return read_streams(data, lines, streams, ahead, 3);
        default: return read_streams(data, lines, streams, 0, -1);
    }
}
