/* kvseq: a persistent, compressed KV cache for llama.cpp.
 *
 * No function throws, aborts or exits. One that fails returns a status, leaves its outputs untouched,
 * and has a one-line cause in kvseq_last_error(). Pointers are borrowed for the call, and must not be
 * NULL unless a comment allows it. Functions may be called from any thread; one kvseq_cache must be
 * used by one thread at a time, like its context. Any number of threads and processes may share a folder. */
#ifndef KVSEQ_H
#define KVSEQ_H

#include <stddef.h>
#include <stdint.h>

#define KVSEQ_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

struct llama_context;
struct llama_context_params;

typedef enum kvseq_status {
    KVSEQ_OK = 0,
    KVSEQ_ERR_ARGUMENT = 1,  /* a NULL, or a value that makes no sense */
    KVSEQ_ERR_IO = 2,        /* a file cannot be read or written */
    KVSEQ_ERR_FORMAT = 3,    /* input is empty, truncated, damaged or of another kind */
    KVSEQ_ERR_MODEL = 4,     /* the model is missing, unsuitable, or not the input's */
    KVSEQ_ERR_PROFILE = 5,   /* a profile is missing, damaged, or cannot give what was asked */
    KVSEQ_ERR_LLAMA = 6,     /* llama.cpp is missing, is another version, or failed */
    KVSEQ_ERR_BUSY = 7,      /* another process held the store for too long */
    KVSEQ_ERR_MEMORY = 8,    /* there is too little memory */
    KVSEQ_ERR_CANCELLED = 9, /* a progress callback asked to stop */
    KVSEQ_ERR_INTERNAL = 10  /* a bug in kvseq */
} kvseq_status;

/* Why this thread's last failed call failed. Valid until its next call. */
KVSEQ_API const char *kvseq_last_error(void);

KVSEQ_API const char *kvseq_version(void);

typedef enum kvseq_log_level { KVSEQ_LOG_NOTE = 0, KVSEQ_LOG_WARNING = 1 } kvseq_log_level;
typedef void (*kvseq_log_fn)(kvseq_log_level level, const char *message, void *user);

/* Sends notes and warnings to `handler`, which any thread may call. NULL restores the default, stderr. */
KVSEQ_API void kvseq_set_log(kvseq_log_fn handler, void *user);

/* kvseq does not link llama.cpp: it binds to the copy that the process has loaded, so that there is
 * never a second. Call this first if that copy's symbols are not global. Otherwise kvseq looks in
 * LLAMA_CPP_LIB_PATH, beside itself, and in llama-cpp-python's folder. Only the first binding counts. */
KVSEQ_API kvseq_status kvseq_use_llama(const char *library_path);

/* ---- Results ---- */

/* Bytes that kvseq made. Reports are JSON in UTF-8, with no terminating zero; see docs/cli.md. */
typedef struct kvseq_buffer kvseq_buffer;

/* A copy of `data`, which may be NULL if `size` is 0. */
KVSEQ_API kvseq_status kvseq_buffer_new(const void *data, size_t size, kvseq_buffer **buffer);
KVSEQ_API const void *kvseq_buffer_data(const kvseq_buffer *buffer);
KVSEQ_API size_t kvseq_buffer_size(const kvseq_buffer *buffer);
/* `buffer` may be NULL. */
KVSEQ_API void kvseq_buffer_free(kvseq_buffer *buffer);

/* ---- Options ---- */

/* Named settings, each read by the functions that it concerns:
 *
 *   model              the GGUF's path; the first file, if it is split
 *   directory          default: KVSEQ_DIR, or else the platform's cache folder
 *   max-size           "500M", "1.5 GiB"; default: KVSEQ_MAX_SIZE, or else a quarter of the disk's room
 *   level              "lossless", "high" (the default), "compact" or "replay"
 *   kl                 in place of a level, the KL to compress to; needs a profile
 *   predictor          "linear" (the default), "draft" or "topk"; a cache takes the first two
 *   model-draft        a draft model's path, for those predictors and for calibrating
 *   top-k              how many next tokens "topk" evaluates; default: 4
 *   reuse-edits        "on" to reuse the stored KV after a short edit, which is approximate; default: "off"
 *   deltas             "on" to code near-duplicates against each other, which can break a level's promise;
 *                      such caches share entries only among themselves; default: "off"
 *   profile            a profile's path, in place of the one in the folder
 *   namespace          entries are shared within one namespace only
 *   shared             a folder that holds a shared store: a cache reads it, and only "push" writes
 *   shared-timeout     seconds for one exchange with it; default: 10 for a cache, 3600 for "push" and "pull"
 *   threads            default: every core
 *   n-gpu-layers       as in llama.cpp; if it is set and not 0, the codec's products run on the GPU too
 *   lora, control-vector                  a path; may be repeated
 *   lora-scaled, control-vector-scaled    "PATH:SCALE"; may be repeated
 *   control-vector-layers                 "FIRST:LAST"; default: all
 *   override-kv        "KEY=TYPE:VALUE", as in llama.cpp; may be repeated
 *   override           any text that stands for a further change to the model; may be repeated
 *   ctx-size, flash-attn, cache-type-k, cache-type-v, rope-freq-base, rope-freq-scale, rope-scale, rope-scaling,
 *   yarn-orig-ctx, yarn-ext-factor, yarn-attn-factor, yarn-beta-fast, yarn-beta-slow
 *                      as in llama.cpp, for the functions that load the model themselves
 *   text               a file to calibrate or measure on, which may be repeated; or a prompt for kvseq_manage()
 *   tokens             how many tokens to calibrate on, or to measure with */
typedef struct kvseq_options kvseq_options;

/* NULL if there is no memory. */
KVSEQ_API kvseq_options *kvseq_options_new(void);
/* Fails with KVSEQ_ERR_ARGUMENT for an unknown name, or a value that does not parse. */
KVSEQ_API kvseq_status kvseq_options_set(kvseq_options *options, const char *name, const char *value);
/* `options` may be NULL. */
KVSEQ_API void kvseq_options_free(kvseq_options *options);

/* Moves one object of a shared store that is no folder. If `data` is NULL, it gets the object called `name`, and
 * sets `*result` to a new buffer that holds it, or leaves that NULL if there is none. Otherwise it puts `data` there.
 * It must return within `seconds`. On failure `*result` may hold the cause, as text. kvseq frees `*result`.
 * Several threads may call it at once, until all that were given these options have returned or been detached. */
typedef kvseq_status (*kvseq_transfer_fn)(const char *name, const void *data, size_t size, double seconds,
                                          kvseq_buffer **result, void *user);
/* In place of the option "shared". `user` may be NULL. */
KVSEQ_API kvseq_status kvseq_options_set_shared(kvseq_options *options, kvseq_transfer_fn transfer, void *user);

/* ---- States as bytes ---- */

/* Compresses a llama.cpp sequence or context state, given as a buffer's or a file's bytes, for the
 * options' model. A state whose layout kvseq does not know is kept losslessly, at any level.
 * `state` and `packed` may be NULL if `size` is 0, which is KVSEQ_ERR_FORMAT. Any bytes are safe to pass. */
KVSEQ_API kvseq_status kvseq_compress(const kvseq_options *options, const void *state, size_t size,
                                      kvseq_buffer **packed);
KVSEQ_API kvseq_status kvseq_decompress(const kvseq_options *options, const void *packed, size_t size,
                                        kvseq_buffer **state);
/* Checks and describes compressed bytes. Needs no model. */
KVSEQ_API kvseq_status kvseq_inspect(const void *packed, size_t size, kvseq_buffer **report);

/* ---- A cache on a context ---- */

typedef struct kvseq_cache kvseq_cache;

/* Opens the cache for a context that was made with `params`. The options must name the model and all
 * that changes it, since a context cannot be asked; set its adapters first, and do not change them.
 * Empties the context's memory, and evaluates a short probe in it. An unusable folder is only a warning. */
KVSEQ_API kvseq_status kvseq_attach(const kvseq_options *options, struct llama_context *context,
                                    const struct llama_context_params *params, kvseq_cache **cache);

/* Keeps a speculative drafter's context, with the same sequences, in step with the cache's own: from here on
 * both are saved and restored. The options name its model. `reads_target` is not 0 for drafters that take
 * the target's hidden states (MTP, EAGLE), and 0 for a plain model. Call it once, before any prompt. */
KVSEQ_API kvseq_status kvseq_attach_draft(kvseq_cache *cache, const kvseq_options *options,
                                          struct llama_context *context, const struct llama_context_params *params,
                                          int reads_target);

/* 0 if a sequence cannot be trimmed at any token, as speculation needs: the model is recurrent, has a
 * sliding window, or has a layout that kvseq does not know. Such a model is cached through checkpoints. */
KVSEQ_API int kvseq_can_rewind(const kvseq_cache *cache);

/* A prompt is read like this:
 *
 *     kvseq_begin(cache, sequence, NULL, tokens, n_tokens, n_held);
 *     while (n_held < n_tokens) {
 *         kvseq_advance(cache, sequence, n_held, -1, &step);
 *         evaluate tokens[step.n_ready, step.stop), and set n_held to step.stop
 *     }
 *     generate, and then kvseq_save()
 *
 * The sequence holds the prompt's first `n_held` tokens already, and kvseq_begin() removes all after them.
 * This ends the sequence's last prompt; with no tokens it only does that, and empties the sequence.
 *
 * `request` may be NULL. Otherwise its namespace, LoRAs and reuse-edits replace those given at attach, for
 * this prompt. Set those LoRAs on the context first: their first use empties the sequence, for a probe. */
KVSEQ_API kvseq_status kvseq_begin(kvseq_cache *cache, int32_t sequence, const kvseq_options *request,
                                   const int32_t *tokens, size_t n_tokens, size_t n_held);

typedef struct kvseq_step {
    size_t n_ready;   /* The sequence holds this many of the prompt's tokens. It is never restored to the last one,
                       * whose logits the host needs. Less than `n_held` if the model could not be rewound. */
    size_t n_exact;   /* The KV after this many is approximate; `n_ready` unless edits were reused. */
    size_t stop;      /* Evaluate no further than this before the next call. */
    int is_restoring; /* Not finished: leave the sequence alone, and call again. */
    int needs_room;   /* The context is full. Free other sequences first, or the restore ends where it is. */
} kvseq_step;

/* Does what is due now that the sequence holds `n_held` of the prompt's tokens: restores, where that gains
 * more than it costs, or takes a checkpoint. Other threads read and decode, and this waits for them up to
 * `seconds`, or to the end if that is negative. A store that is damaged, unreadable, of a newer version or
 * slower than prefilling is a miss and a warning. */
KVSEQ_API kvseq_status kvseq_advance(kvseq_cache *cache, int32_t sequence, size_t n_held, double seconds,
                                     kvseq_step *step);

/* Stores whichever of the sequence's first `n_tokens` tokens are not yet stored. It copies the state and
 * returns; compression and writing follow on other threads, and their failures are warnings. If earlier saves
 * hold too much memory, it waits for them no longer than these tokens take to prefill, and then stores nothing.
 *
 * The KV must be a function of the tokens: never shifted, free of images, and built only on what this
 * cache restored. Fails with KVSEQ_ERR_ARGUMENT if the sequence does not hold that many. */
KVSEQ_API kvseq_status kvseq_save(kvseq_cache *cache, int32_t sequence, const int32_t *tokens, size_t n_tokens);

/* Guesses up to `most` tokens that follow `tokens`, from the stored sequences of the prompt's namespace,
 * and returns how many it wrote to `draft`. The host must verify them. Any failure gives 0. */
KVSEQ_API size_t kvseq_draft(kvseq_cache *cache, int32_t sequence, const int32_t *tokens, size_t n_tokens,
                             int32_t *draft, size_t most);

/* The store's bytes on disk, or the last answer if the disk is slow to tell; 0 if `cache` is NULL. Any thread may
 * call it at any time. */
KVSEQ_API uint64_t kvseq_store_size(const kvseq_cache *cache);

/* Tells how long the host took to prefill some tokens, which decides when a restore is worth it. */
KVSEQ_API void kvseq_note_prefill(kvseq_cache *cache, size_t n_tokens, double seconds);

/* Waits until every save is on disk. If `seconds` is not negative, gives up on the rest after that long;
 * saves go from a prompt's start to its end, so what was written stays of use. Saves fail once another process
 * has held the store's lock for 30 seconds without writing. In a long conversation with a model that needs
 * checkpoints, one within 128 tokens of the last on disk stays in memory. */
KVSEQ_API kvseq_status kvseq_flush(kvseq_cache *cache, double seconds);

/* Flushes, and fails with KVSEQ_ERR_IO unless this prompt would be restored to its last token. If `pin` is not 0,
 * keeps it from eviction. */
KVSEQ_API kvseq_status kvseq_confirm(kvseq_cache *cache, const int32_t *tokens, size_t n_tokens, int pin);

/* Flushes, with 2 seconds in place of those 30, and frees. It does not wait again for what a flush gave up on.
 * It does not touch the context, which may be gone. `cache` may be NULL. */
KVSEQ_API void kvseq_detach(kvseq_cache *cache);

/* ---- Looking after the store ---- */

/* Runs "stats", "list", "why", "verify", "pin", "unpin", "remove", "purge", "push" or "pull", and reports the result.
 * "why" and "pull" need a `prompt`, of `prompt_size` bytes, and the options' model. "pin", "unpin", "remove" and
 * "push" need those or an `id`, as "list" gives it. Pass NULL for whichever is not used. */
KVSEQ_API kvseq_status kvseq_manage(const kvseq_options *options, const char *action, const char *id,
                                    const char *prompt, size_t prompt_size, kvseq_buffer **report);

/* ---- Calibration and measurement ---- */

/* Called now and then, on the caller's thread, with a fraction from 0 to 1. Return 0 to stop. */
typedef int (*kvseq_progress_fn)(const char *phase, double fraction, void *user);

/* Fits a profile to the options' model, or adopts a related model's, and installs it. This takes
 * minutes. After KVSEQ_ERR_CANCELLED or a crash, the same call resumes. `progress` may be NULL. */
KVSEQ_API kvseq_status kvseq_calibrate(const kvseq_options *options, kvseq_progress_fn progress, void *user,
                                       kvseq_buffer **report);

/* Measures each level, and llama.cpp's quantized caches, on the options' texts. `progress` may be NULL. */
KVSEQ_API kvseq_status kvseq_measure(const kvseq_options *options, kvseq_progress_fn progress, void *user,
                                     kvseq_buffer **report);

#ifdef __cplusplus
}
#endif

#endif
