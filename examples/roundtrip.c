/* Compresses a state that llama.cpp saved, decompresses it, and checks that it came back exactly:
 *
 *     cc roundtrip.c -lkvseq -o roundtrip && ./roundtrip model.gguf state.bin
 *
 * CMakeLists.txt in this folder builds it with find_package(kvseq). */
#include <kvseq.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_USAGE = 2 };

/* Ends the program with kvseq's own message if a call failed. */
static void check(kvseq_status status) {
    if (status != KVSEQ_OK) {
        fprintf(stderr, "%s\n", kvseq_last_error());
        exit(EXIT_FAILURE);
    }
}

/* Returns an open file's size, and leaves the file at its start. Returns -1 on failure. */
static long file_size(FILE *file) {
    if (fseek(file, 0, SEEK_END) != 0) {
        return -1;
    }
    const long size = ftell(file);
    rewind(file);
    return size;
}

/* Returns a file's bytes, which the caller frees, and sets `*size`. Returns NULL if there are none to read. */
static void *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    if (file == NULL) {
        return NULL;
    }
    const long length = file_size(file);
    void *bytes = length > 0 ? malloc(length) : NULL;
    if (bytes != NULL) {
        *size = fread(bytes, 1, length, file);
        if (*size == 0) {
            free(bytes);
            bytes = NULL;
        }
    }
    fclose(file);
    return bytes;
}

int main(int argc, char **argv) {
    size_t size = 0;
    void *state = argc == 3 ? read_file(argv[2], &size) : NULL;
    if (state == NULL) {
        fprintf(stderr, "usage: roundtrip MODEL STATE, where STATE is a file that can be read\n");
        return EXIT_USAGE;
    }

    kvseq_options *options = kvseq_options_new();
    check(kvseq_options_set(options, "model", argv[1]));
    check(kvseq_options_set(options, "level", "lossless"));

    kvseq_buffer *packed = NULL;
    check(kvseq_compress(options, state, size, &packed));

    kvseq_buffer *restored = NULL;
    check(kvseq_decompress(options, kvseq_buffer_data(packed), kvseq_buffer_size(packed), &restored));

    const int is_exact = kvseq_buffer_size(restored) == size && memcmp(kvseq_buffer_data(restored), state, size) == 0;
    printf("%zu bytes became %zu, and came back %s\n", size, kvseq_buffer_size(packed),
           is_exact ? "exactly" : "changed");

    kvseq_buffer_free(restored);
    kvseq_buffer_free(packed);
    kvseq_options_free(options);
    free(state);
    return is_exact ? EXIT_SUCCESS : EXIT_FAILURE;
}
