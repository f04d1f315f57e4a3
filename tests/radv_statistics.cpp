// Has the first Vulkan device compile a SPIR-V file, so that RADV prints its statistics.
// The arguments are the file, its entry point, and the size of its subgroups or 0.

#include <vulkan/vulkan.h>

#include <fstream>
#include <iterator>
#include <string>

int main(int, char** arguments) {
  VkApplicationInfo application{VK_STRUCTURE_TYPE_APPLICATION_INFO};
  application.apiVersion = VK_API_VERSION_1_3;
  VkInstanceCreateInfo instance_info{VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO};
  instance_info.pApplicationInfo = &application;
  VkInstance instance;
  VkPhysicalDevice card;
  uint32_t one = 1;
  if (vkCreateInstance(&instance_info, nullptr, &instance)) return 1;
  if (vkEnumeratePhysicalDevices(instance, &one, &card) < 0 || !one) return 2;
  VkDeviceCreateInfo device_info{VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO};
  VkDevice device;
  if (vkCreateDevice(card, &device_info, nullptr, &device)) return 3;

  VkDescriptorSetLayoutBinding bindings[16];
  for (uint32_t i = 0; i < 16; ++i) {
    bindings[i] = {i, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT};
  }
  VkDescriptorSetLayoutCreateInfo set_info{VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO};
  set_info.bindingCount = 16, set_info.pBindings = bindings;
  VkDescriptorSetLayout set;
  vkCreateDescriptorSetLayout(device, &set_info, nullptr, &set);
  VkPipelineLayoutCreateInfo layout_info{VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO};
  layout_info.setLayoutCount = 1, layout_info.pSetLayouts = &set;
  VkComputePipelineCreateInfo info{VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO};
  vkCreatePipelineLayout(device, &layout_info, nullptr, &info.layout);

  std::ifstream file(arguments[1], std::ios::binary);
  const std::string code(std::istreambuf_iterator<char>(file), {});
  VkShaderModuleCreateInfo module_info{VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO};
  module_info.codeSize = code.size(), module_info.pCode = (const uint32_t*)code.data();
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo required{
      VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO};
  required.requiredSubgroupSize = std::stoi(arguments[3]);
  info.stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO};
  info.stage.stage = VK_SHADER_STAGE_COMPUTE_BIT, info.stage.pName = arguments[2];
  if (required.requiredSubgroupSize) info.stage.pNext = &required;
  VkPipeline pipeline;
  if (vkCreateShaderModule(device, &module_info, nullptr, &info.stage.module)) return 4;
  return vkCreateComputePipelines(device, nullptr, 1, &info, nullptr, &pipeline) ? 5 : 0;
}
