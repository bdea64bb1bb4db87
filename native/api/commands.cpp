// kvseq.h: the functions that need no host's context, each of which is one of the command's subcommands.
#include "admin/compact.h"
#include "admin/manage.h"
#include "api/boundary.h"
#include "calibrate/automatic/automatic.h"
#include "calibrate/calibrate.h"
#include "calibrate/common/workspace.h"
#include "calibrate/measure.h"
#include "llama/model.h"
#include "statefile/statefile.h"

using namespace kvseq;
using namespace kvseq::api;

kvseq_status kvseq_compress(const kvseq_options *options, const void *state, size_t size, kvseq_buffer **packed) {
    return return_bytes(packed, [&] { return compress(*required(options), borrow_bytes(state, size)); });
}

kvseq_status kvseq_decompress(const kvseq_options *options, const void *packed, size_t size, kvseq_buffer **state) {
    return return_bytes(state, [&] { return decompress(*required(options), borrow_bytes(packed, size)); });
}

kvseq_status kvseq_inspect(const void *packed, size_t size, kvseq_buffer **report) {
    return return_report(report, [&] { return inspect(borrow_bytes(packed, size)); });
}

kvseq_status kvseq_manage(const kvseq_options *options, const char *action, const char *id, const char *prompt,
                          size_t prompt_size, kvseq_buffer **report) {
    return return_report(report, [&] {
        const Settings &settings = *required(options);
        ManageRequest request;
        request.action = required(action);
        if (id) {
            request.id = id;
        }
        if (prompt) {
            request.prompt = std::string(prompt, prompt_size);
        }
        ManageHooks hooks;
        hooks.load_tokenizer = load_tokenizer;
        hooks.discard_calibration_files = calibrate::discard_workspaces;
        return manage(settings, std::move(request), hooks);
    });
}

kvseq_status kvseq_compact(const kvseq_options *options, kvseq_progress_fn progress, void *user,
                           kvseq_buffer **report) {
    return return_report(
        report, [&] { return compact_store(*required(options), calibrate::calibrate_if_due, {progress, user}); });
}

kvseq_status kvseq_calibrate(const kvseq_options *options, kvseq_progress_fn progress, void *user,
                             kvseq_buffer **report) {
    return return_report(report, [&] { return calibrate::calibrate(*required(options), {progress, user}); });
}

kvseq_status kvseq_measure(const kvseq_options *options, kvseq_progress_fn progress, void *user,
                           kvseq_buffer **report) {
    return return_report(report, [&] { return calibrate::measure(*required(options), {progress, user}); });
}
