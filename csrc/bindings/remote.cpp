#include "bindings/bindings.h"
#include "formats/shard.h"
#include "io/fetcher.h"

namespace tokenfeed {

void bind_remote(py::module_& module) {
  module.attr("FEW_SHARDS") = kFewShards;
  using Strings = std::vector<std::string>;
  py::class_<Fetcher, std::shared_ptr<Fetcher>>(module, "Fetcher")
      .def(py::init<Strings, Strings>());
  py::class_<Store, std::shared_ptr<Store>>(module, "Store")
      .def(py::init<std::shared_ptr<Fetcher>, std::string>())
      .def("ask", [](const Store& self, const std::string& url, const std::string& question,
                     u64 start, u64 stop) {
        std::string answer;
        run_without_gil([&] {
          self.fetcher->ask(url, self.settings, question, {start, stop}, [&](u64 offset, u64 size) {
            answer.resize(offset + size);
            return answer.data() + offset;
          });
        });
        return py::bytes(answer);
      });
  py::class_<RemoteFile, std::shared_ptr<RemoteFile>>(module, "RemoteFile")
      .def(py::init<std::shared_ptr<Store>, std::string, u64>());
}

}  // namespace tokenfeed
