/* Takes the plugin through the calls that TensorRT makes, from creation to `enqueue`. */
#include <NvInferRuntime.h>

#include <initializer_list>
#include <memory>

using namespace nvinfer1;
extern "C" IPluginCreatorInterface *const *getCreators(int32_t &count);

#define REQUIRE(condition) \
  if (!(condition)) return __LINE__

template <class Capability> static Capability &as(IPluginV3 &plugin, PluginCapabilityType type) {
  return *static_cast<Capability *>(plugin.getCapabilityInterface(type));
}

static IPluginCreatorV3One &creator() {
  int32_t count = 0;
  return *static_cast<IPluginCreatorV3One *>(getCreators(count)[0]);
}

/* The entry of a plugin that was made from the serialized fields of one for `entry`. */
extern "C" int entry_after_serializing(int32_t entry) {
  PluginField field{"entry", &entry, PluginFieldType::kINT32, 1};
  const PluginFieldCollection fields{1, &field};
  int32_t stored = -1;
  for (TensorRTPhase phase : {TensorRTPhase::kBUILD, TensorRTPhase::kRUNTIME}) {
    std::unique_ptr<IPluginV3> plugin(creator().createPlugin("layer", &fields, phase));
    auto &runtime = as<IPluginV3OneRuntime>(*plugin, PluginCapabilityType::kRUNTIME);
    field = runtime.getFieldsToSerialize()->fields[0];
    stored = *static_cast<const int32_t *>(field.data), field.data = &stored;
  }
  return stored;
}

/* Returns 0, or the line of what failed. `sizes` are of weights, streams, state, events and event. */
extern "C" int run_plugin(int32_t entry, int float_events, const int64_t *sizes, void *const *tensors,
                          void *workspace, size_t workspace_bytes, cudaStream_t stream) {
  const PluginField field{"entry", &entry, PluginFieldType::kINT32, 1};
  const PluginFieldCollection given{1, &field};
  std::unique_ptr<IPluginV3> built(creator().createPlugin("layer", &given, TensorRTPhase::kBUILD));
  auto &build = as<IPluginV3OneBuild>(*built, PluginCapabilityType::kBUILD);

  const Dims shapes[] = {{1, {sizes[0]}}, {2, {sizes[1], sizes[2]}}, {3, {sizes[1], sizes[3], sizes[4]}}};
  DataType types[5] = {DataType::kINT32, DataType::kINT32, float_events ? DataType::kFLOAT : DataType::kINT32};
  REQUIRE(build.getNbOutputs() == 2 && build.getOutputDataTypes(types + 3, 2, types, 3) == 0);
  PluginTensorDesc fixed[5] = {};
  DynamicPluginTensorDesc open[5] = {};
  for (int at = 0; at < 5; at++) {
    fixed[at] = {shapes[at < 3 ? at : at - 2], types[at], TensorFormat::kLINEAR, 1};
    open[at].desc = fixed[at], open[at].max = fixed[at].dims;
    REQUIRE(build.supportsFormatCombination(at, open, 3, 2));
  }
  REQUIRE(build.configurePlugin(open, 3, open + 3, 2) == 0);
  REQUIRE(build.getWorkspaceSize(open, 3, open + 3, 2) == workspace_bytes);

  auto *fields = as<IPluginV3OneRuntime>(*built, PluginCapabilityType::kRUNTIME).getFieldsToSerialize();
  std::unique_ptr<IPluginV3> loaded(creator().createPlugin("layer", fields, TensorRTPhase::kRUNTIME));
  std::unique_ptr<IPluginV3> attached(
      as<IPluginV3OneRuntime>(*loaded, PluginCapabilityType::kRUNTIME).attachToContext(nullptr));
  auto &runtime = as<IPluginV3OneRuntime>(*attached, PluginCapabilityType::kRUNTIME);
  fixed[1].dims.d[1]++;
  REQUIRE(runtime.onShapeChange(fixed, 3, fixed + 3, 2) != 0);
  fixed[1].dims.d[1]--;
  REQUIRE(runtime.onShapeChange(fixed, 3, fixed + 3, 2) == 0);
  REQUIRE(runtime.enqueue(fixed, fixed + 3, tensors, tensors + 3, workspace, stream) == 0);
  return 0;
}
