/* A TensorRT plugin, for TensorRT 10 and 11. All the work is behind launch.h, which holds either
 * the whole model or the scans of its quantized states.
 *
 *   inputs   weights  int32 [words]
 *            state    int32 [streams, words]
 *            events   int32 [streams, events, words]  float for a scan
 *   outputs  next     int32 [streams, words]
 *            outputs  float [streams, events, values]
 *
 * Bytes travel as int32 words, since TensorRT lets no plugin produce uint8. The attribute `entry`
 * picks the step or the peek, or one of the scans. */
#include <NvInferRuntime.h>

#include <cstring>
#include <new>

#include "launch.h"

using namespace nvinfer1;

namespace {

enum Input { WEIGHTS, STATE, EVENTS, INPUT_COUNT };
enum Output { NEXT, OUTPUTS, OUTPUT_COUNT };
constexpr char ENTRY_FIELD[] = "entry";

template <class Interface> struct Named : Interface {
  char const *getPluginName() const noexcept override { return EDGESSM_PLUGIN_NAME; }
  char const *getPluginVersion() const noexcept override { return EDGESSM_PLUGIN_VERSION; }
  char const *getPluginNamespace() const noexcept override { return EDGESSM_PLUGIN_NAMESPACE; }
};

class Plugin : public IPluginV3,
               public Named<IPluginV3OneCore>,
               public IPluginV3OneBuild,
               public IPluginV3OneRuntime {
 public:
  explicit Plugin(int32_t entry) : entry_(entry) {}

  IPluginCapability *getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild *>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime *>(this);
    return static_cast<IPluginV3OneCore *>(this);
  }
  IPluginV3 *clone() noexcept override { return new (std::nothrow) Plugin(entry_); }
  IPluginV3 *attachToContext(IPluginResourceContext *) noexcept override { return clone(); }
  PluginFieldCollection const *getFieldsToSerialize() noexcept override { return &fields_; }

  int32_t getNbOutputs() const noexcept override { return OUTPUT_COUNT; }

  int32_t getOutputDataTypes(DataType *types, int32_t, DataType const *, int32_t) const noexcept override {
    types[NEXT] = DataType::kINT32, types[OUTPUTS] = DataType::kFLOAT;
    return 0;
  }

  int32_t getOutputShapes(DimsExprs const *in, int32_t count, DimsExprs const *, int32_t,
                          DimsExprs *out, int32_t, IExprBuilder &builder) noexcept override {
    if (count != INPUT_COUNT || in[EVENTS].nbDims != 3) return -1;
    out[NEXT] = in[STATE], out[OUTPUTS] = in[EVENTS];
    out[OUTPUTS].d[2] = builder.constant(sizes().output_words);
    return 0;
  }

  bool supportsFormatCombination(int32_t at, DynamicPluginTensorDesc const *tensors, int32_t inputs,
                                 int32_t) noexcept override {
    const bool floats = at == inputs + OUTPUTS || (at == EVENTS && EDGESSM_EVENTS_ARE_FLOATS);
    const DataType type = floats ? DataType::kFLOAT : DataType::kINT32;
    return tensors[at].desc.type == type && tensors[at].desc.format == TensorFormat::kLINEAR;
  }

  int32_t configurePlugin(DynamicPluginTensorDesc const *, int32_t count,
                          DynamicPluginTensorDesc const *, int32_t) noexcept override {
    return count == INPUT_COUNT ? 0 : -1;
  }

  size_t getWorkspaceSize(DynamicPluginTensorDesc const *in, int32_t,
                          DynamicPluginTensorDesc const *, int32_t) const noexcept override {
    return in[STATE].max.d[0] * sizes().scratch_bytes;
  }

  int32_t onShapeChange(PluginTensorDesc const *in, int32_t, PluginTensorDesc const *,
                        int32_t) noexcept override {
    Dims const &weights = in[WEIGHTS].dims, &state = in[STATE].dims, &events = in[EVENTS].dims;
    const bool fits = weights.nbDims == 1 && weights.d[0] == EDGESSM_WEIGHTS_WORDS &&
                      state.nbDims == 2 && state.d[1] == sizes().state_words && events.nbDims == 3 &&
                      events.d[0] == state.d[0] && events.d[2] == sizes().event_words;
    return fits ? 0 : -1;
  }

  int32_t enqueue(PluginTensorDesc const *described, PluginTensorDesc const *, void const *const *in,
                  void *const *out, void *workspace, cudaStream_t stream) noexcept override {
    Dims const &events = described[EVENTS].dims;
    return edgessm_launch(entry_, in[WEIGHTS], in[STATE], out[NEXT], in[EVENTS],
                          static_cast<float *>(out[OUTPUTS]), workspace, static_cast<int>(events.d[0]),
                          static_cast<int>(events.d[1]), stream);
  }

 private:
  edgessm_sizes const &sizes() const { return EDGESSM_SIZES[entry_]; }

  int32_t entry_;
  PluginField field_{ENTRY_FIELD, &entry_, PluginFieldType::kINT32, 1};
  PluginFieldCollection fields_{1, &field_};
};

class Creator : public Named<IPluginCreatorV3One> {
 public:
  PluginFieldCollection const *getFieldNames() noexcept override { return &fields_; }

  IPluginV3 *createPlugin(char const *, PluginFieldCollection const *given,
                          TensorRTPhase) noexcept override {
    int32_t entry = 0;
    for (int32_t at = 0; given && at < given->nbFields; at++) {
      PluginField const &field = given->fields[at];
      if (!field.name || std::strcmp(field.name, ENTRY_FIELD) != 0) continue;
      if (field.type != PluginFieldType::kINT32 || !field.data) return nullptr;
      std::memcpy(&entry, field.data, sizeof entry);
    }
    return entry >= 0 && entry < EDGESSM_ENTRY_COUNT ? new (std::nothrow) Plugin(entry) : nullptr;
  }

 private:
  PluginField field_{ENTRY_FIELD, nullptr, PluginFieldType::kINT32, 1};
  PluginFieldCollection fields_{1, &field_};
};

}  // namespace

/* The two symbols that TensorRT looks for. With them, the library need not link to TensorRT. */
extern "C" EDGESSM_API void setLoggerFinder(ILoggerFinder *) {}

extern "C" EDGESSM_API IPluginCreatorInterface *const *getCreators(int32_t &count) {
  static Creator creator;
  static IPluginCreatorInterface *const creators[] = {&creator};
  count = 1;
  return creators;
}
