#include "csrc/record/writer.h"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <csignal>
#include <future>

#include "tests/csrc/record/scratch_folder.h"

namespace dlinspect::record {
namespace {

using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class Writing : public InScratchFolder {
 protected:
  WriterOptions options() {
    WriterOptions options;
    options.merged_file = folder / "record-0000.jsonl";
    return options;
  }

  static void submit(Writer& writer, int64_t step) {
    writer.submit(
        [step](Words&) { return std::vector{step_with(step, static_cast<double>(step))}; });
  }
};

TEST_F(Writing, JobsRunInOrderOffTheCallersThread) {
  Writer writer(options());
  std::thread::id worker = std::this_thread::get_id();
  writer.submit([&](Words&) {
    worker = std::this_thread::get_id();
    return std::vector<StepRecord>{};
  });
  for (int step = 0; step < 1000; ++step) submit(writer, step);
  writer.flush();
  EXPECT_NE(worker, std::this_thread::get_id());
  const std::vector<double> values = values_in(folder);
  EXPECT_EQ(values.size(), 1000);
  EXPECT_TRUE(std::ranges::is_sorted(values));
}

TEST_F(Writing, AFullDiskWarnsOnceAndWritingResumesOnWholeLines) {
  Writer writer(options());
  submit(writer, 0);
  writer.flush();
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight{file_size(folder / "record-0000.jsonl") + 10, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  submit(writer, 1);
  submit(writer, 2);
  writer.flush();
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  submit(writer, 3);
  writer.close();
  EXPECT_THAT(writer.take_warnings(), ElementsAre(HasSubstr("cannot write")));
  EXPECT_THAT(values_in(folder), ElementsAre(0, 3));
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(Writing, AFailingJobCostsOnlyItsStep) {
  Writer writer(options());
  writer.submit([](Words&) -> std::vector<StepRecord> { throw std::runtime_error("device lost"); });
  submit(writer, 1);
  writer.close();
  EXPECT_THAT(writer.take_warnings(), ElementsAre(HasSubstr("device lost")));
  EXPECT_THAT(values_in(folder), ElementsAre(1));
}

TEST_F(Writing, AStuckLoggerLeavesTheRecordWhole) {
  WriterOptions impatient = options();
  impatient.has_loggers = true;
  impatient.patience = 500ms;
  Writer writer(impatient);
  for (int step = 0; step < 100; ++step) submit(writer, step);
  EXPECT_FALSE(writer.flush());
  EXPECT_THAT(writer.take_warnings(), ElementsAre(HasSubstr("a logger does not return")));
  EXPECT_EQ(values_in(folder).size(), 100);
}

TEST_F(Writing, AStuckDiskDoesNotStopTheCaller) {
  WriterOptions impatient = options();
  impatient.patience = 10ms;
  std::promise<void> release;
  Writer writer(impatient);
  writer.submit([released = release.get_future().share()](Words&) {
    released.wait();
    return std::vector<StepRecord>{};
  });
  for (int step = 0; step < 100; ++step)
    writer.submit([](Words&) { return std::vector<StepRecord>{}; });
  writer.close();
  EXPECT_THAT(writer.take_warnings(), ElementsAre(HasSubstr("does not answer")));
  release.set_value();
}

}  // namespace
}  // namespace dlinspect::record
