#include "admin/verify.h"

#include "base/log.h"
#include "cache/record_check.h"
#include "store/inventory.h"
#include "store/removal.h"
#include "store/verify.h"

namespace kvseq {
namespace {

void verify_profile(const store::Store &store, const Path &path, store::Findings &findings) {
    try {
        if (is_intact_profile(InputFile(path).read_all().view())) {
            return;
        }
    } catch (const Error &error) {
        findings.skipped.emplace_back(error.what());
        return;
    }
    size_t n_records = 0;
    if (!is_missing(store.config().first_folder())) {
        n_records = store::remove_with_profile(store, *profile_id_of(path));
    }
    real_files().remove(path);
    findings.repairs.push_back(join("removed the damaged profile ", path.string(), " and the ", n_records,
                                    " records that needed it; run `kvseq calibrate` again"));
}

store::VerifyReport verify_profiles_and_records(const StoreOptions &options) {
    const store::Store store = options.open();
    Profiles profiles(options);
    store::Findings of_profiles;
    for (const Path &path : profiles.files()) {
        verify_profile(store, path, of_profiles);
    }
    store::VerifyReport verdict = store::verify(store, record_check(profiles));
    verdict.repairs.insert(verdict.repairs.begin(), of_profiles.repairs.begin(), of_profiles.repairs.end());
    verdict.skipped.insert(verdict.skipped.begin(), of_profiles.skipped.begin(), of_profiles.skipped.end());
    return verdict;
}

} // namespace

Json verify_store(const StoreOptions &options) {
    store::VerifyReport verdict;
    try {
        verdict = verify_profiles_and_records(options);
    } catch (const Error &error) {
        if (error.fault() != Fault::unsupported) {
            throw;
        }
        verdict.skipped.push_back(join("the store is not used: ", error.what()));
    }
    if (!verdict.skipped.empty()) {
        warn(verdict.skipped.size(), " could not be checked, and are left as they are; ", verdict.skipped.front());
    }
    return {{"records", verdict.n_records}, {"repairs", verdict.repairs}, {"skipped", verdict.skipped}};
}

} // namespace kvseq
