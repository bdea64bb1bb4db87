/* Compresses a state that llama.cpp saved, and checks that it comes back:
 *
 *     cc roundtrip.c -lkvseq -o roundtrip && ./roundtrip model.gguf state.bin */
#include <kvseq.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void check(kvseq_status status) {
    if (status != KVSEQ_OK) {
        fprintf(stderr, "%s\n", kvseq_last_error());
        exit(1);
    }
}

int main(int argc, char **argv) {
    FILE *file = argc == 3 ? fopen(argv[2], "rb") : NULL;
    const long end = file && fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
    void *state = end > 0 && fseek(file, 0, SEEK_SET) == 0 ? malloc(end) : NULL;
    const size_t size = state ? fread(state, 1, end, file) : 0;
    if (size == 0) {
        fprintf(stderr, "usage: roundtrip MODEL STATE, where STATE is a file that can be read\n");
        exit(2);
    }
    fclose(file);

    kvseq_options *options = kvseq_options_new();
    kvseq_buffer *packed = NULL, *restored = NULL;
    check(kvseq_options_set(options, "model", argv[1]));
    check(kvseq_options_set(options, "level", "lossless"));
    check(kvseq_compress(options, state, size, &packed));
    check(kvseq_decompress(options, kvseq_buffer_data(packed), kvseq_buffer_size(packed), &restored));
    const int same = kvseq_buffer_size(restored) == size && memcmp(kvseq_buffer_data(restored), state, size) == 0;
    printf("%zu bytes became %zu, and came back %s\n", size, kvseq_buffer_size(packed), same ? "exactly" : "changed");

    kvseq_buffer_free(restored);
    kvseq_buffer_free(packed);
    kvseq_options_free(options);
    free(state);
    return !same;
}
